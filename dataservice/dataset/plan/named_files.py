"""Finds the files and folders that the strings in user code may name. Native code can read those unseen."""

import itertools
import os
import re
import tempfile
from collections.abc import Iterator

from dataservice.dataset.plan.fingerprint import Fingerprints

_MAX_PATH = 4096
_PLAIN_NAMES = 10_000  # of further strings, only those that look like a path are tried
_MAX_FOLDERS = 8
_MAX_SUFFIXES = 8
_LOOKS_LIKE_PATH = re.compile(r"/|\.\w{1,12}$")
_SUFFIX = re.compile(r"[\w-]*\.\w{1,12}")
_NO_FILES = ("/proc/", "/sys/", "/dev/")


class NamedFiles:
    """For the code and values that `fingerprints` has walked."""

    def __init__(self, fingerprints: Fingerprints) -> None:
        texts = dict.fromkeys([*fingerprints.used_texts(), *fingerprints.variables().values()])
        self._texts = [
            os.path.expanduser(text) if text.startswith("~/") else text
            for number, text in enumerate(texts)
            if 0 < len(text) < _MAX_PATH and (number < _PLAIN_NAMES or _LOOKS_LIKE_PATH.search(text))
        ]
        self._folders = list(itertools.islice(filter(os.path.isdir, self._texts), _MAX_FOLDERS))
        self._code_files = fingerprints.code_files

    def candidates(self) -> Iterator[str]:
        """Each string by itself, within each named folder, and with each ending such as ".json". Most name nothing."""
        endings = (text for text in self._texts if text.startswith((".", "_", "-")) and _SUFFIX.fullmatch(text))
        suffixes = ["", *itertools.islice(endings, _MAX_SUFFIXES)]
        for text, suffix in itertools.product(self._texts, suffixes):
            for folder in [""] if os.path.isabs(text) else ["", *self._folders]:
                path = os.path.join(folder, text + suffix)
                if path not in self._code_files and not path.startswith(_NO_FILES):  # the script, as `__file__`
                    yield path

    def data_folders(self) -> list[str]:
        """The named folders, without those that hold everything else too."""
        general = [os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir()]

        def is_general(folder: str) -> bool:
            prefix = os.path.join(os.path.abspath(folder), "")
            return prefix.startswith(_NO_FILES) or any(os.path.join(one, "").startswith(prefix) for one in general)

        return [folder for folder in self._folders if not is_general(folder)]
