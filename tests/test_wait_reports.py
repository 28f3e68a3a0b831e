from dataservice.wait_reports import WaitReports


def test_a_wait_is_reported_after_five_seconds_and_then_every_minute():
    reports = WaitReports()
    assert [now for now in range(100, 240) if reports.is_due(now)] == [105, 165, 225]


def test_a_wait_counts_from_when_it_began_and_again_after_a_reset():
    reports = WaitReports(began=90)
    assert reports.is_due(100)
    reports.reset()
    assert [now for now in range(200, 210) if reports.is_due(now)] == [205]
