"""Out-of-fold predictions as tables, for one's own analysis and post-processing."""

import dataclasses
from typing import NamedTuple

import pandas as pd

from kitlib import workspace
from kitlib.base.errors import KitError
from kitlib.ensemble.oof import oof_of_blend, predict_oof
from kitlib.files.storage import StrPath
from kitlib.inference.blend import Blend
from kitlib.inference.run import find_runs


class Predictions(NamedTuple):
    """Two tables with the same rows, one per labelled window: `row_id`, `file`, `site`, `hour`, and the classes."""

    predictions: pd.DataFrame
    truth: pd.DataFrame


def out_of_fold(data_dir: StrPath = "", work_dir: StrPath = "", member: str = "") -> Predictions:
    """What the blend would submit for the labelled files that it may be scored on, before your own `postprocess`.

    With `member`, the name of any run or member, it is that one's alone, under the blend's post-processing.
    Where no soundscape is labelled, a row is a held-out focal recording, mixed into a background.
    """
    blend = Blend.load(workspace.earlier_result("blend.json", workspace.work_folder(work_dir)))
    competition, work = workspace.open_workspace(data_dir, work_dir, dataclasses.asdict(blend.edition))
    runs = find_runs(workspace.run_folders([], work))
    if member:
        oof = predict_oof(competition, runs, work, members=[member])
        oof = dataclasses.replace(oof, site_species=blend.site_species)
        blend = Blend.of(competition, oof.members, blend.rule, blend.stages[0])
    else:
        oof, blend = oof_of_blend(competition, runs, work, blend)
    if not oof.members:
        raise KitError(" ".join(["There are no out-of-fold predictions.", *oof.notes]))
    predictions = oof.table(oof.answer(blend)).iloc[oof.rows].reset_index(drop=True)
    truth = pd.concat(
        [predictions.iloc[:, :4], pd.DataFrame(oof.truth.astype(int), columns=competition.classes)], axis=1
    )
    return Predictions(predictions, truth)
