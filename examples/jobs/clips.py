"""Making a clip, and drawing on its frames, with ffmpeg."""

import importlib.metadata
import subprocess
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

FFMPEG = ["ffmpeg", "-nostdin", "-loglevel", "error", "-y"]


def film(clip: Path, frames: int, height: int) -> None:
    """A slow pan over scikit-image's astronaut, cat and cup of coffee."""
    data = importlib.metadata.distribution("scikit-image").locate_file("skimage/data")
    width = height * 16 // 9
    wall = Image.new("RGB", (3 * height, height))
    for place, name in enumerate(["astronaut", "chelsea", "coffee"]):
        with Image.open(f"{data}/{name}.png") as photo:
            wall.paste(photo.resize((height, height)), (place * height, 0))
    wall.save(still := clip.with_suffix(".ppm"))
    matrix = "bt709" if height >= 720 else "smpte170m"
    pan = (
        f"crop={width}:{height}:(iw-ow)*n/{frames}:0,scale=out_color_matrix={matrix},format=yuv420p"
    )
    source = ["-loop", "1", "-i", str(still), "-frames:v", str(frames), "-vf", pan]
    encoder = ["-c:v", "libx264", "-preset", "veryfast", "-colorspace", matrix]
    subprocess.run([*FFMPEG, *source, *encoder, clip], check=True)
    still.unlink()


def bare(video: Path, clip: Path) -> None:
    """Takes a video's H.264 stream out of its container."""
    subprocess.run(
        [*FFMPEG, "-i", video.absolute(), "-an", "-c:v", "copy", "-f", "h264", clip], check=True
    )


def frames(clip: Path, folder: Path, every: int = 1) -> list[Path]:
    folder.mkdir()
    choice = ["-vf", f"select=not(mod(n\\,{every}))", "-vsync", "0", "-start_number", "0"]
    # Its usual conversion to RGB is a level or two off.
    choice += ["-sws_flags", "neighbor+accurate_rnd+full_chroma_int"]
    subprocess.run([*FFMPEG, "-i", clip, *choice, "%05d.png"], check=True, cwd=folder)
    return sorted(folder.iterdir())


def draw(frame: Path, boxes: list[dict[str, Any]], labels: list[str]) -> None:
    with Image.open(frame) as image:
        pen, line = ImageDraw.Draw(image), max(2, image.height // 270)
        font = ImageFont.load_default(8 * line)
        for box in boxes:
            corner = box["left"], box["top"]
            pen.rectangle((*corner, box["right"], box["bottom"]), outline="yellow", width=line)
            caption = f"{labels[box['index']]} {box['probability']:.0%}"
            pen.rectangle(pen.textbbox(corner, caption, font), fill="yellow")
            pen.text(corner, caption, "black", font)
        image.save(frame)
