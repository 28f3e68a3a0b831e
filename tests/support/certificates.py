"""Throwaway certificates, made by the openssl command."""

import subprocess
from pathlib import Path


def make_certificate(folder, name, authority=None, host="127.0.0.1"):
    """Returns the paths of a certificate and its key. Without such a pair as `authority`, it is an authority's."""
    certificate, key = Path(folder) / f"{name}.pem", Path(folder) / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", f"/CN={name}", "-days", "2", "-out", certificate, "-keyout", key]
    if authority is not None:
        command += ["-CA", authority[0], "-CAkey", authority[1]]
        command += ["-addext", f"subjectAltName=IP:{host}", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(command, check=True, capture_output=True)
    return str(certificate), str(key)
