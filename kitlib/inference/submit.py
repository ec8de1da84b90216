"""The offline run: from a bundle and a test folder to a submission.csv that is valid and on time."""

import contextlib
import functools
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from kitlib.base.errors import KitError, listing_causes
from kitlib.base.parallel import threads_per_file, usable_cores
from kitlib.competition.submission import Form
from kitlib.files import audio
from kitlib.files.storage import StrPath, atomic_file, refuse_inside
from kitlib.inference.blend import Blend
from kitlib.inference.bundle import Bundle, Scorer
from kitlib.inference.deadline import SAFETY, pace, score_in_time
from kitlib.inference.network import Network
from kitlib.inference.own_step import OwnStep, apply_step, window_table
from kitlib.inference.postprocessing import Scores
from kitlib.inference.workers import Workers

# Of the limit: Kaggle's clock also runs while the kernel starts and the notebook is converted.
RESERVE, RESERVE_AT_LEAST_S = 0.02, 3
_SAVES = 10


def write_submission(
    bundle_dir: StrPath,
    data_dir: StrPath,
    output: StrPath = "submission.csv",
    time_limit_minutes: float | None = None,
    started: float | None = None,
    postprocess: OwnStep | None = None,
) -> pd.DataFrame:
    """Score the test folder of `data_dir`, write `output`, and return its table.

    The limit is the edition's unless given, and counts from `started` (by `time.monotonic`) or from now.
    An empty test folder gives a dry run, and a file with the sample's rows.
    `postprocess` is your own last step: from a table like `out_of_fold`'s to a new one.
    """
    started, folder, output = started or time.monotonic(), Path(data_dir).expanduser(), Path(output).expanduser()
    bundle = Bundle.open(bundle_dir)
    blend = bundle.blend
    print(bundle)
    if blend.postprocess and not postprocess:
        raise KitError(
            f"{bundle} was scored with a postprocess of your own. The inference notebook that 07_package stages has it."
        )
    form = Form.of_folder(folder, blend.edition, blend.classes, blend.scored_classes)
    refuse_inside(output, folder)
    limit_s = 60 * blend.edition.within(time_limit_minutes).time_limit_minutes
    deadline = started + limit_s - max(RESERVE * limit_s, RESERVE_AT_LEAST_S)
    files = audio.audio_in(folder / blend.edition.test_dir)
    if not files:
        _dry_run(bundle, folder, deadline, postprocess)
        return _save(form.table([], {}), output)

    began = time.monotonic()
    _save(form.table(files, {}), output)
    saved = time.monotonic()
    deadline -= (saved - began) * (3 + len(blend.members))  # for blending and writing at the end
    with _workers(bundle, len(files)) as workers:
        for scored, failures in score_in_time(files, len(blend.members), workers, deadline):  # noqa: B007
            if saved + limit_s / _SAVES < time.monotonic() < deadline - limit_s / _SAVES / 2:
                _save(form.table(files, answers(blend, scored)), output)
                saved = time.monotonic()
    if len(failures) == len(files):
        output.unlink()
        raise KitError(f"No test file could be read: {listing_causes(failures)}")
    table = _save(form.table(files, answers(blend, scored)), output)
    if postprocess:
        try:
            table = _save(form.table(files, answers(blend, scored, postprocess)), output)
        except KitError as error:  # a hidden run that fails has no score at all
            print(f"WARNING: {error} The submission is without it.", file=sys.stderr)
    _report(blend, scored, failures, len(files), time.monotonic() - started)
    _report_silence(scored, deadline)
    if scored and len(files) < blend.edition.test_files / 10:
        print(_projection(blend, scored, len(files), deadline - began)[0])
    return table


def answers(
    blend: Blend, scored: dict[Path, list[Scores]], postprocess: OwnStep | None = None
) -> dict[Path, np.ndarray]:
    """Each scored file's values, from the members that all files have."""
    if not scored:
        return {}
    files = sorted(scored)
    members = [Scores.join(own) for own in zip(*map(scored.__getitem__, files))]
    values, counts = blend.answer(members), members[0].counts
    if postprocess:
        values = apply_step(
            postprocess, window_table(values, files, counts, blend.edition, blend.classes), blend.classes
        )
        values = values > 0.5 if blend.edition.wants_decisions else values
    return dict(zip(files, np.split(values, counts.cumsum()[:-1])))


def _workers(bundle: Bundle, files: int) -> contextlib.closing[Workers]:
    load = functools.partial(Network, threads=threads_per_file(files))
    return contextlib.closing(Workers(functools.partial(Scorer, bundle, load), min(files, usable_cores())))


def _save(table: pd.DataFrame, output: Path) -> pd.DataFrame:
    with atomic_file(output) as scratch:
        table.to_csv(scratch, index=False, float_format="%.10g")
    return table


def _report(
    blend: Blend, scored: dict[Path, list[Scores]], failures: dict[Path, str], files: int, seconds: float
) -> None:
    kept = min(map(len, scored.values()), default=len(blend.members))
    members = f"{kept} of {len(blend.members)} members"
    print(f"Scored {len(scored)} of {files} files with {members} in {seconds:.0f} s.")
    alarms = [f"{file.name}: {cause}. Its rows are filled in." for file, cause in failures.items()]
    if dropped := [member.name for member in blend.members[kept:]]:
        alarms.append(f"To end in time, these members were left out for all files: {', '.join(dropped)}.")
    if late := files - len(scored) - len(failures):
        alarms.append(f"OUT OF TIME, or of workers: {late} of {files} files were NOT SCORED. Their rows are filled in.")
    for alarm in alarms:
        print(f"WARNING: {alarm}", file=sys.stderr)


def _report_silence(files: Iterable[Path], deadline: float) -> None:
    for file in files:
        if time.monotonic() < deadline and audio.is_silent(file):
            print(f"WARNING: {file.name} is silent, or all NaN. Its scores mean nothing.", file=sys.stderr)


def _dry_run(bundle: Bundle, folder: Path, deadline: float, postprocess: OwnStep | None) -> None:
    """Run the real networks on training soundscapes, or on noise if there are none, and project the hidden run."""
    edition, available_s = bundle.blend.edition, deadline - time.monotonic()
    files: Sequence[Path] = audio.audio_in(folder / edition.soundscape_dir)[: 3 * usable_cores()]
    print(
        f"The test folder is empty. This is a dry run on {f'{len(files)} training soundscapes' if files else 'noise'}."
    )
    with tempfile.TemporaryDirectory() as scratch:
        if not files:
            files = [Path(scratch, f"noise-{core}.wav") for core in range(usable_cores())]
            for file in files:
                soundfile.write(file, audio.trial_noise(60 * audio.RATE), audio.RATE)
        with _workers(bundle, len(files)) as workers:
            *_, (scored, failures) = score_in_time(files, len(bundle.blend.members), workers, deadline)
    if not scored:
        cause = listing_causes(failures) if failures else "the time limit ran out"
        raise KitError(f"The dry run scored no file: {cause}.")
    answers(bundle.blend, scored, postprocess)  # so that a fault in it shows before the hidden run
    text, fitting = _projection(bundle.blend, scored, len(files), available_s)
    if not fitting:
        raise KitError(f"{text} Not even the first member will fit: choose a lighter one.")
    print(text)


def _projection(blend: Blend, scored: dict[Path, list[Scores]], files: int, available_s: float) -> tuple[str, int]:
    edition, members = blend.edition, min(map(len, scored.values()))
    per_second = [[own._replace(cost_s=own.cost_s / own.duration_s) for own in file] for file in scored.values()]
    seconds = pace(per_second, members) * edition.test_file_s * edition.test_files / min(usable_cores(), files)
    fitting = int((SAFETY * seconds <= available_s).sum())
    text = (
        f"Projected for the hidden set ({edition.test_files} files of {edition.test_file_s:g} s): "
        f"{seconds[-1] / 60:.1f} min with {members} members, against {available_s / 60:.1f} min available. "
        f"{fitting} of {len(blend.members)} members will fit."
    )
    return text, fitting
