"""The offline run: from a bundle and a test folder to a submission.csv that is valid and on time."""

import contextlib
import functools
import itertools
import sys
import tempfile
import time
from collections.abc import Sequence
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
from kitlib.inference.network import Network
from kitlib.inference.postprocessing import Scores
from kitlib.inference.timeline import count_windows
from kitlib.submit.deadline import SAFETY, fitting, pace, score_in_time
from kitlib.submit.own_step import OwnStep, TimedStep, window_table
from kitlib.submit.workers import Workers

# Of the limit: Kaggle's clock also runs while the kernel starts and the notebook is converted.
RESERVE = 0.02
RESERVE_AT_LEAST_S = 3
_SAVES = 10
_STEP_SAFETY = 1.5  # on the measured time of a postprocess
_STEP_SHARE = 0.5  # of the time limit: the dry run refuses a postprocess that takes longer
Scored = dict[Path, list[Scores]]  # each file's scores by the first members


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
    `postprocess` is your own last step: from a table like `out_of_fold`'s to a new one. It may also take
    `members`: by name, such a table for each member that the time allowed.
    """
    started = started or time.monotonic()
    folder = Path(data_dir).expanduser()
    output = Path(output).expanduser()
    bundle = Bundle.open(bundle_dir)
    blend = bundle.blend
    print(bundle)
    if blend.postprocess and not postprocess:
        raise KitError(
            f"{bundle} was scored with a postprocess of your own. The inference notebook that 07_package stages has it."
        )
    files = audio.audio_in(folder / blend.edition.test_dir)
    form = Form.of_folder(folder, blend.edition, blend.classes, blend.scored_classes, files)
    refuse_inside(output, folder)
    print(form)
    limit_s = 60 * blend.edition.within(time_limit_minutes).time_limit_minutes
    deadline = started + limit_s - max(RESERVE * limit_s, RESERVE_AT_LEAST_S)
    if not files:
        _dry_run(bundle, folder, deadline, postprocess)
        print(f"{output} has the sample's rows, with placeholders. Kaggle's run on the hidden files gives real values.")
        return _save(form.table({}), output)

    began = time.monotonic()
    _save(form.table({}), output)
    saved = time.monotonic()
    deadline -= (saved - began) * (3 + len(blend.members))  # for blending and writing at the end
    trial = _rehearse(blend, files, postprocess) if postprocess else None

    def kept_s() -> float:
        return _STEP_SAFETY * trial.seconds if trial else 0.0

    interval_s = limit_s / _SAVES  # so that a killed run leaves most of its work
    with _workers(bundle, len(files)) as workers:
        for scored, failures in score_in_time(files, len(blend.members), workers, deadline, kept_s=kept_s):  # noqa: B007
            if saved + interval_s < time.monotonic() < deadline - interval_s / 2:
                _save(form.table(answers(blend, scored)), output)
                saved = time.monotonic()
    if trial:
        trial.ends_within(0)  # stops it
    values = answers(blend, scored)
    try:
        if len(failures) == len(files):
            raise KitError(f"No test file could be read: {listing_causes(failures)}")
        alarms = form.gaps(values)
    except KitError:
        output.unlink()
        raise
    table = _save(form.table(values), output)
    if postprocess and values:
        try:
            table = _save(form.table(_after_step(blend, scored, postprocess, deadline - time.monotonic())), output)
        except KitError as error:  # a hidden run that fails has no score at all
            alarms.append(f"{error} The submission is without it.")
    _report(blend, scored, failures, len(files), time.monotonic() - started, alarms)
    for file in scored:
        if time.monotonic() < deadline and audio.is_silent(file):
            _warn(f"{file.name} is silent, or all NaN. Its scores mean nothing.")
    if scored and len(files) < blend.edition.test_files / 10:
        _project(blend, scored, len(files), deadline - began)
    return table


def answers(blend: Blend, scored: Scored) -> dict[Path, np.ndarray]:
    """Each scored file's values, from the members that all files have."""
    return _by_file(blend.answer(_joined(scored)), scored) if scored else {}


def _joined(scored: Scored) -> list[Scores]:
    """For each member that all files have, its scores for all of them, in the order of their names."""
    return [Scores.join(by_file) for by_file in zip(*(scored[file] for file in sorted(scored)))]


def _by_file(values: np.ndarray, scored: Scored) -> dict[Path, np.ndarray]:
    """Cut the rows of `_joined` scores into files again."""
    files = sorted(scored)
    ends = np.cumsum([len(scored[file][0].windows) for file in files])
    return dict(zip(files, np.split(values, ends[:-1])))


def _after_step(blend: Blend, scored: Scored, step: OwnStep, left_s: float) -> dict[Path, np.ndarray]:
    """The `answers` after a user's step, in the time that is left. A second is taken from the reserve if need be."""
    members = _joined(scored)
    table = window_table(blend.answer(members), sorted(scored), members[0].counts, blend.edition, blend.classes)
    alone = {member.name: blend.answer([scores]) for member, scores in zip(blend.members, members)}
    values = TimedStep(step, table, blend.classes, alone).values(max(1, left_s))
    return _by_file(values > 0.5 if blend.edition.wants_decisions else values, scored)


def _rehearse(blend: Blend, files: Sequence[Path], step: OwnStep) -> TimedStep:
    """Start a user's step on random scores for `files`, to learn how long it takes at that size."""
    edition = blend.edition
    count = count_windows(edition.test_file_s, edition.window_s)
    values = np.random.default_rng(0).random((len(files) * count, len(blend.classes)))
    table = window_table(values, files, [count] * len(files), edition, blend.classes)
    return TimedStep(step, table, blend.classes, {member.name: values for member in blend.members})


def _workers(bundle: Bundle, files: int) -> contextlib.closing[Workers]:
    load = functools.partial(Network, threads=threads_per_file(files))
    return contextlib.closing(Workers(functools.partial(Scorer, bundle, load), min(files, usable_cores())))


def _save(table: pd.DataFrame, output: Path) -> pd.DataFrame:
    with atomic_file(output) as scratch:
        table.to_csv(scratch, index=False, float_format="%.10g")
    return table


def _report(
    blend: Blend, scored: Scored, failures: dict[Path, str], files: int, seconds: float, alarms: list[str]
) -> None:
    kept = min(map(len, scored.values()), default=len(blend.members))
    print(f"Scored {len(scored)} of {files} files with {kept} of {len(blend.members)} members in {seconds:.0f} s.")
    for alarm in alarms:
        _warn(alarm)
    for file, cause in failures.items():
        _warn(f"{file.name}: {cause}. Its rows are filled in.")
    if dropped := [member.name for member in blend.members[kept:]]:
        _warn(f"To end in time, these members were left out for all files: {', '.join(dropped)}.")
    if late := files - len(scored) - len(failures):
        _warn(f"OUT OF TIME, or of workers: {late} of {files} files were NOT SCORED. Their rows are filled in.")


def _warn(text: str) -> None:
    print(f"WARNING: {text}", file=sys.stderr)


def _dry_run(bundle: Bundle, folder: Path, deadline: float, postprocess: OwnStep | None) -> None:
    """Run the real networks on training soundscapes, or on noise if there are none, and project the hidden run."""
    edition = bundle.blend.edition
    available_s = deadline - time.monotonic()
    files: Sequence[Path] = audio.audio_in(folder / edition.soundscape_dir)[: 3 * usable_cores()]
    source = f"{len(files)} training soundscapes" if files else "noise"
    print(f"The test folder is empty. This is a dry run on {source}.")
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
    if postprocess:
        allowed_s = _STEP_SHARE * available_s
        _after_step(bundle.blend, scored, postprocess, allowed_s)  # so that a fault in it shows before the hidden run
        numbered = zip(range(edition.test_files), itertools.cycle(files))
        trial = _rehearse(bundle.blend, [Path(f"{number}_{file.name}") for number, file in numbered], postprocess)
        if not trial.ends_within(allowed_s):
            raise KitError(f"postprocess takes over {allowed_s:.0f} s for {edition.test_files} files. Make it faster.")
        print(f"postprocess takes {trial.seconds:.1f} s for {edition.test_files} files.")
        available_s -= _STEP_SAFETY * trial.seconds
    if not _project(bundle.blend, scored, len(files), available_s):
        raise KitError(f"Not even the first member will fit in {available_s / 60:.1f} min: choose a lighter one.")


def _project(blend: Blend, scored: Scored, files: int, available_s: float) -> int:
    """Print how long the hidden set will take, at the pace of `scored`. Returns how many members will fit."""
    edition = blend.edition
    members = min(map(len, scored.values()))
    per_second = [[part._replace(cost_s=part.cost_s / part.duration_s) for part in file] for file in scored.values()]
    seconds = pace(per_second, members) * edition.test_file_s * edition.test_files / min(usable_cores(), files)
    count = fitting(SAFETY * seconds, available_s)
    print(
        f"Projected for the hidden set ({edition.test_files} files of {edition.test_file_s:g} s): "
        f"{seconds[-1] / 60:.1f} min for {members} of the members, against {available_s / 60:.1f} min available. "
        f"{count} of {len(blend.members)} members will fit."
    )
    return count
