"""The fonts of the PDF and PNG figures."""

import functools
from pathlib import Path

import matplotlib
from matplotlib import font_manager

from labkit.files import atomic_path

_WIDE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei")
_COMMON_CHARACTERS = "".join(map(chr, range(32, 127))) + "·±°×−–—…≥≤"


def families(for_pdf: bool) -> list[str]:
    """Return the font families that are tried in turn for each character."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    names = ["DejaVu Sans", *(name for name in _WIDE_FONTS if name in installed)]
    return [_small_font(), *names] if for_pdf else names


@functools.cache
def _small_font() -> str:
    """Register a cut of DejaVu Sans with only the common characters, and return its family.

    Each PDF embeds a subset of its font. Cutting that from the whole font takes as long as drawing.
    """
    family = "DejaVu Sans Common"
    path = Path(matplotlib.get_cachedir(), f"labkit-dejavu-{matplotlib.__version__}.ttf")
    if not path.exists():
        from fontTools import subset

        options = subset.Options(legacy_kern=True, recalc_timestamp=False)
        options.drop_tables += ["GDEF", "GPOS", "GSUB", "MATH", "FFTM"]
        font = subset.load_font(font_manager.findfont("DejaVu Sans"), options)
        cutter = subset.Subsetter(options)
        cutter.populate(text=_COMMON_CHARACTERS)
        cutter.subset(font)
        with atomic_path(path) as partial:
            font.save(partial)
    font_manager.fontManager.ttflist.append(font_manager.FontEntry(str(path), name=family))
    return family
