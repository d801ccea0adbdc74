"""Users' text files, in the encodings that editors and spreadsheets save."""

import codecs
import io
import re
import warnings
from pathlib import Path
from typing import IO

from labkit.errors import InputError, InputWarning

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BEYOND_ASCII = re.compile("[^\0-\x7f]+")
_UNDECODED = re.compile("[\udc80-\udcff]")
_LONGEST_ACCENTED_RUN = 3  # bytes. Cyrillic, Chinese and Japanese come in longer ones.


class UserText(io.TextIOWrapper):
    """UTF-8, UTF-16 or UTF-32; or Windows-1252, which Excel's plain "CSV" is in much of the world.

    Other code pages can't be told apart reliably, so they are refused.
    """

    def __init__(self, file: IO[bytes], path: Path) -> None:
        encoding = _encoding(file.read(4))
        file.seek(0)
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        super().__init__(file, encoding, errors)
        self._path, self._line, self._warned = path, 1, False

    def read(self, size: int | None = -1) -> str:
        try:
            return self._repaired(super().read(size))
        except UnicodeError:
            raise self._cut_off() from None

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        try:
            return self._repaired(super().readline(size))
        except UnicodeError:
            raise self._cut_off() from None

    def _repaired(self, text: str) -> str:
        try:
            text.encode()  # far quicker than a search for undecoded bytes
        except UnicodeEncodeError:
            text = _BEYOND_ASCII.sub(self._as_windows, text)
        self._line += text.count("\n")
        return text

    def _as_windows(self, found: re.Match[str]) -> str:
        if not _UNDECODED.search(found[0]):
            return found[0]
        raw = found[0].encode("utf-8", "surrogateescape")
        text = raw.decode("cp1252", "replace")
        refused = len(raw) > _LONGEST_ACCENTED_RUN or "\ufffd" in text
        if refused or not self._warned:
            line = self._line + found.string.count("\n", 0, found.start())
            place = f"{self._path}, line {line}: not UTF-8"
            if refused:
                raise InputError(f"{place}, and its encoding can't be told. Save it as UTF-8.")
            advice = f"so it is read as Windows-1252, which gives '{text}'. If that is wrong,"
            warnings.warn(f"{place}, {advice} save it as UTF-8.", InputWarning, stacklevel=1)
            self._warned = True
        return text

    def _cut_off(self) -> InputError:
        return InputError(f"{self._path}: its {self.encoding.upper()} text is cut off or damaged.")


def _encoding(start: bytes) -> str:
    for mark, name in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return name
    zeros = "".join("x" if byte else "0" for byte in start)  # UTF-16 without a mark, in ASCII
    return {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros, "utf-8-sig")


def read_user_text(path: Path) -> str:
    with UserText(path.open("rb"), path) as file:
        return file.read()
