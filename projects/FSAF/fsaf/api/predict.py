"""The job of `fsaf predict`: from images, videos and live sources to files in one folder."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import groupby
from pathlib import Path

from ..console import Progress, logger, speaking
from ..errors import Interrupted, UserError, counted, some_of
from ..files import atomic_write
from ..inference import Predictor
from ..inference.labels import FORMATS, stale_labels, writing_labels
from ..inference.live import FreshFrames
from ..inference.results import Result, Results
from ..inference.sources import (
    DRAWN,
    LABELS,
    PREDICTIONS,
    Source,
    drawn_files,
    find_sources,
    is_image,
    name_of,
    open_video,
)
from ..inference.video import Frame
from ..inference.video_writer import writing_video
from ..modeling import FSAF
from ..outputs import Outputs, owning
from ..runtime.interruption import Interruption
from .options import Settings, output_folder, with_options

COMMAND = "predict"


@speaking()
def predict(
    model: str | Path,
    sources: Sequence[Source],
    output: str | Path | None = None,
    *,
    threshold: float | None = None,
    classes: str | Sequence[str] | None = None,
    tile: int | None = None,
    format: str | None = None,
    draw: bool = True,
    show_levels: bool = False,
    image_size: int | None = None,
    device: str | int | None = None,
    settings: Settings | None = None,
) -> None:
    """Write predictions.json, drawn/ and, with a `format`, labels/.

    An unreadable source is named, and the rest are finished. Stopping keeps what is finished.
    """
    if format is not None and format not in FORMATS:
        raise UserError(f"The format is one of {', '.join(FORMATS)}, not {format!r}.")
    found, settings = find_sources(sources), with_options(settings, device, output=output)
    folder = output_folder(settings.get("OUTPUT_DIR"), COMMAND)
    predictor = Predictor(model, threshold, settings, tile, classes=classes, image_size=image_size)
    if show_levels and not isinstance(predictor.model, FSAF):
        raise UserError(f"--show-levels needs a checkpoint of an FSAF model, and {model} is none.")
    predictor.shows_progress = True
    name = Path(model).expanduser().resolve().name
    PredictionJob(predictor, folder, draw, show_levels, format, name).run(found)


class PredictionJob:
    """Signals take effect only while a result is computed, so each file is left whole."""

    def __init__(
        self,
        predictor: Predictor,
        folder: Path,
        draw: bool = True,
        levels: bool = False,
        format: str | None = None,
        model_name: str = "FSAF",
    ) -> None:
        self._predictor, self._folder, self._draw = predictor, folder, draw
        self._format, self._model_name = format, model_name
        self._results = Results(predictor, draw, levels, copies=format is not None)
        self._interruption, self._open_files = Interruption(), ExitStack()
        self._stopped_by: BaseException | None = None
        self._add: Callable[[Result], None] | None = None
        self._images = self._objects = 0

    def run(self, sources: Sequence[Source]) -> None:
        folder = self._folder
        self._drawn = drawn_files(sources, folder / DRAWN) if self._draw else {}
        self._stale = stale_labels(Outputs(folder, COMMAND), sources) if self._format else []
        files = [folder / PREDICTIONS, *self._drawn.values(), *self._stale]
        with (
            owning(folder, COMMAND, [file.relative_to(folder) for file in files]),
            self._interruption.listening(),
            self._open_files,
        ):
            self._interruption.deferred = True
            for still, group in groupby(sources, is_image):
                if still:
                    self._predict_images([x for x in group if isinstance(x, Path)])
                    continue
                for source in group:
                    if not self._stopped_by:
                        self._predict_video(source)
            # A camera or stream that never answered leaves the folder as it was.
            if not self._stopped_by and any(isinstance(x, Path) for x in sources):
                self._add = self._add or self._begin()
        self._conclude("image" if any(map(is_image, sources)) else "frame")

    def _predict_images(self, files: list[Path]) -> None:
        with closing(Progress("Predicting", len(files), "image")) as progress:
            for result in self._kept(self._results.of_images(files)):
                if isinstance(result.drawing, bytes):
                    with atomic_write(self._drawn[result.source], durable=False) as file:
                        file.write(result.drawing)
                progress.advance()

    def _predict_video(self, source: Source) -> None:
        try:
            video = open_video(source, with_sound=self._draw)
        except UserError as error:
            self._results.pass_over(source, error)
            return
        name, writer, done, given = name_of(source), None, 0, 0
        with ExitStack() as stack:
            fresh = FreshFrames(video) if video.is_live else None
            stack.callback(lambda: video.close() if not fresh or fresh.stop() else None)
            if fresh:
                logger.info(f"Watching {name}. Ctrl-C stops, and keeps the results.")
            progress = stack.enter_context(
                closing(Progress(Path(name).name, video.length, "frame"))
            )
            for result in self._kept(self._results.of_frames(source, fresh or video, bool(fresh))):
                if isinstance(drawing := result.drawing, Frame):
                    writer = writer or stack.enter_context(
                        writing_video(self._drawn[source], video, drawing.bgr)
                    )
                    writer.write(drawing)
                done, given = done + 1, result.entry["frame"] + 1
                objects = len(result.entry["detections"])
                progress.advance(
                    f"{objects} objects, {given - done} frames dropped" if fresh else ""
                )
            if writer and not self._stopped_by:
                writer.write_sound(until=math.inf)
        if given > done:
            logger.info(
                f"Dropped {given - done} of {given} frames, since the model is slower than {name}."
            )

    def _kept(self, results: Iterator[Result]) -> Iterator[Result]:
        """Each result once it is recorded, until a signal or an error ends the job."""
        while not self._stopped_by:
            try:
                with self._interruption.at_once():
                    result = next(results, None)
            except (KeyboardInterrupt, Exception) as error:
                self._stopped_by = error
                return
            if result is None:
                return
            self._add = self._add or self._begin()
            self._add(result)
            yield result

    def _begin(self) -> Callable[[Result], None]:
        """Opens predictions.json and labels/. Until then, an earlier run's are untouched."""
        stack, add_labels = self._open_files, None
        stream = stack.enter_context(atomic_write(self._folder / PREDICTIONS))
        stream.write(b"[")
        stack.callback(stream.write, b"\n]\n")
        if self._format:
            for file in self._stale:
                file.unlink()
            for folder in {file.parent for file in self._stale}:
                with suppress(OSError):  # unless it holds more
                    folder.rmdir()
            about = self._folder / LABELS, self._predictor.class_names, self._model_name
            add_labels = stack.enter_context(writing_labels(self._format, *about))

        def add(result: Result) -> None:
            stream.write(((",\n" if self._images else "\n") + json.dumps(result.entry)).encode())
            self._images += 1
            self._objects += len(result.entry["detections"])
            if add_labels:
                add_labels(result)

        return add

    def _conclude(self, unit: str) -> None:
        file, stop = self._folder / PREDICTIONS, self._stopped_by
        count = counted(self._images, unit)
        kept = f"{file} holds the first {count}." if self._images else "Nothing was written."
        if isinstance(stop, KeyboardInterrupt):
            number = (stop if isinstance(stop, Interrupted) else Interrupted()).number
            raise Interrupted(f"Interrupted. {kept}", number)
        if stop:
            logger.info(kept)
            raise stop
        if self._images:
            places = [file, *[self._folder / DRAWN] * self._draw]
            places += [self._folder / LABELS] * bool(self._format)
            logger.info(
                f"Found {counted(self._objects, 'object')} with a score above "
                f"{self._predictor.threshold:.2f} in {count}. See {some_of(places)}."
            )
        if self._results.unreadable:
            raise UserError(f"Could not read {some_of(self._results.unreadable)}.")
