"""Videos for tests to predict on, and their frames and sound read back."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

MILLISECOND = Fraction(1, 1000)


def write_video(file, images, times=None, sound=0, codec="h264", rotation=0, **options):
    """Ten frames a second, or at `times` in milliseconds. The sound is a tone from 0.5 s on."""
    times = times or range(0, 100 * len(images), 100)
    with av.open(Path(file), "w", **options) as container:
        stream = container.add_stream(codec, 10, {"g": "5"})
        stream.codec_context.height, stream.codec_context.width, _ = images[0].shape
        stream.codec_context.pix_fmt = "yuvj444p" if codec == "mjpeg" else "yuv420p"
        unit = Fraction(1, 10) if Path(file).suffix == ".avi" else MILLISECOND
        stream.codec_context.time_base = unit
        if rotation:
            stream.set_display_rotation(rotation)
        track = sound and container.add_stream(
            "aac" if codec == "h264" else "pcm_s16le", 8000, layout="mono"
        )
        for image, time in zip(images, times, strict=True):
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.pts, frame.time_base = int(time * MILLISECOND / unit), unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if track:
            seconds = np.arange(int(8000 * sound)) / 8000
            tone = (0.5 * np.sin(2 * np.pi * 440 * seconds) * (seconds > 0.5)).astype("f")
            frame = av.AudioFrame.from_ndarray(tone[None], "flt", "mono")
            frame.sample_rate, frame.pts = 8000, 0
            container.mux([*track.encode(frame), *track.encode()])


def frames_of(file):
    """Each frame by its time in milliseconds."""
    with av.open(Path(file)) as container:
        frames = container.decode(video=0)
        return {round(1000 * x.time): x.to_ndarray(format="bgr24") for x in frames}


def sound_of(file):
    """When it is first loud, when it ends, and its pitch."""
    with av.open(Path(file)) as container:
        frames = list(container.decode(audio=0))
    samples, rate = np.concatenate([x.to_ndarray()[0] for x in frames]), frames[0].sample_rate
    pitch = abs(np.fft.rfft(samples)).argmax() * rate / len(samples)
    start = frames[0].time
    return start + (abs(samples) > 0.1).argmax() / rate, start + len(samples) / rate, pitch
