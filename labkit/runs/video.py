"""Writing clips, which training does so that reports only have to embed them."""

from collections.abc import Iterable
from pathlib import Path

import imageio_ffmpeg
import numpy as np


def write_mp4(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """H.264 that browsers play, from (height, width, 3) uint8 frames with even sides."""
    writer = None
    for frame in frames:
        if writer is None:
            writer = imageio_ffmpeg.write_frames(
                str(path),
                frame.shape[1::-1],
                fps=fps,
                quality=3,  # reports embed their clips, and flat drawings bear it well
                macro_block_size=2,
                output_params=["-preset", "veryfast", "-threads", "1", "-movflags", "+faststart"],
            )
            writer.send(None)
        writer.send(np.ascontiguousarray(frame))
    if writer is None:
        raise ValueError("A clip needs at least one frame.")
    writer.close()
