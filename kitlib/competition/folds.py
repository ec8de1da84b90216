"""Folds that keep recordists, and sites, apart. They depend on the tables and the stored split, never on a seed."""

from collections.abc import Collection

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

ALWAYS_TRAIN, UNASSIGNED = -1, -2
MIN_SITES = 3
GROUPINGS = {"site": "new sites", "day": "new days at known sites", "file": "new files"}  # what each one's score is of
Fold = int | str  # a number, or "all" for a final refit


def recording_folds(recordings: pd.DataFrame, n_folds: int, known: np.ndarray | None = None) -> np.ndarray:
    """A fold per focal recording, with each class spread as evenly as whole recordists allow.

    Copies of one recording share a fold. The `known` folds stay, but for those that are `UNASSIGNED`.
    """
    if recordings.empty:
        return np.zeros(0, int)
    groups = recordist_groups(recordings)
    known = np.full(len(groups), UNASSIGNED) if known is None else known
    labels = pd.factorize(recordings["primary_label"], sort=True)[0]
    counts = sparse.csr_array((np.ones(len(groups)), (groups, labels)))
    sizes = counts.sum(axis=1)
    totals = counts.sum(axis=0)
    fold_of = pd.Series(known).groupby(groups).max().to_numpy(copy=True)
    filled = np.zeros((n_folds, len(totals)))
    load = np.zeros(n_folds)
    for group in np.lexsort((-sizes, fold_of == UNASSIGNED)):
        span = slice(counts.indptr[group], counts.indptr[group + 1])
        present = counts.indices[span]
        share = counts.data[span] / totals[present]
        if fold_of[group] == UNASSIGNED:
            # Of equals the last: the largest recordist goes there, so that fold 0 is a typical one.
            fold_of[group] = np.lexsort((-load, -(filled[:, present] * share).sum(axis=1).round(12)))[-1]
        if fold_of[group] != ALWAYS_TRAIN:
            filled[fold_of[group], present] += share
            load[fold_of[group]] += sizes[group]
    return keep_classes_in_training(
        np.where(known == UNASSIGNED, fold_of[groups], known), groups, recordings["primary_label"]
    )


def soundscape_folds(
    soundscapes: pd.DataFrame, n_folds: int, labels: pd.Series, only_here: Collection[str], known: np.ndarray
) -> np.ndarray:
    """A fold per soundscape, by `group`. Fold 0 judges the most classes. The `known` folds stay.

    Parameters
    ----------
    labels : the classes in each soundscape, as tuples.
    only_here : the classes that have no focal recording. A group that alone has one always trains.

    Groups without labels always train, unless none has any: then some are held out, as backgrounds to validate on.
    """
    groups = soundscapes["group"]
    labelled = soundscapes["labelled"]
    rare = labels.map(lambda names: [name for name in names if name in only_here])
    alone = keep_classes_in_training(pd.factorize(groups)[0], groups, rare) == ALWAYS_TRAIN
    fold_of = pd.Series(known).groupby(groups.to_numpy()).max().to_dict()
    counted = labelled & ~alone if labelled.any() or groups.nunique() < n_folds else ~labelled
    sizes = groups[counted].value_counts().sort_index().sort_values(ascending=False, kind="stable")
    used = known.max(initial=-1) + 1
    load = np.bincount(known[counted & (known >= 0)], minlength=max(used, min(n_folds, len(sizes))))
    for group, size in sizes.items():
        if fold_of[group] == UNASSIGNED:
            fold_of[group] = load.argmin()
            load[fold_of[group]] += size
    folds = np.where(known == UNASSIGNED, groups.map(fold_of).to_numpy(int).clip(min=ALWAYS_TRAIN), known)
    if not used:  # of equals, the fold with the largest group goes last, as for recordists
        order = sorted(range(len(load)), key=lambda fold: (-len(set().union(*labels[folds == fold])), fold == 0))
        folds = np.array([order.index(fold) if fold >= 0 else fold for fold in folds], int)
    return keep_classes_in_training(folds, groups, rare)


def keep_classes_in_training(folds: np.ndarray, groups: pd.Series | np.ndarray, labels: pd.Series) -> np.ndarray:
    """Where a class would lie in a single fold, its smallest group gets `ALWAYS_TRAIN`.

    `labels` holds a name, or a list of names, for each file.
    """
    folds = folds.copy()
    numbers = pd.factorize(np.asarray(groups), sort=True)[0]
    sizes = np.bincount(numbers)
    names = labels.reset_index(drop=True).explode().dropna()
    for _, rows in sorted(names.groupby(names.to_numpy()).groups.items()):
        if len(set(folds[rows])) == 1:
            owners = np.unique(numbers[rows])
            folds[numbers == owners[sizes[owners].argmin()]] = ALWAYS_TRAIN
    return folds


def held_out(folds: pd.Series, fold: Fold, repeat: bool = False) -> np.ndarray:
    """A mask of the files that `fold` must not train on.

    With `repeat`, fewer groups than folds go round: of four sites, folds 0 and 4 hold out the same.
    """
    if isinstance(fold, str) or not (folds >= 0).any():
        return np.zeros(len(folds), bool)
    return (folds == (fold % (folds.max() + 1) if repeat else fold)).to_numpy()


def recordist_groups(recordings: pd.DataFrame) -> np.ndarray:
    """Number the sets of recordings that share a recordist or an id. An unnamed recordist joins nothing."""
    if recordings.empty:
        return np.zeros(0, int)
    ids = pd.factorize(recordings["id"], sort=True)[0]
    names = recordings["author"].str.lower()
    authors = pd.factorize(names.where(~names.isin(["", "unknown"])), sort=True)[0]
    named = authors >= 0
    first_author = ids.max() + 1
    nodes = first_author + authors.max() + 1
    links = sparse.coo_array((np.ones(named.sum()), (ids[named], first_author + authors[named])), shape=(nodes, nodes))
    return connected_components(links, directed=False)[1][ids]


def seeded_sample(table: pd.DataFrame, most: int) -> pd.DataFrame:
    """Up to `most` rows, the same every time. So training and OOF scores validate on the same recordings."""
    return table.sample(frac=1, random_state=0)[:most]


def default_grouping(soundscapes: pd.DataFrame) -> str:
    """By "site", or by "day" where fewer than three sites are labelled."""
    sites = set(soundscapes["site"][soundscapes["labelled"]])
    return "site" if len(sites) >= MIN_SITES else "day"


def soundscape_groups(soundscapes: pd.DataFrame, group_by: str = "") -> pd.Series:
    """What is held out together: a site, a site's day, or a file. A file whose name gives neither stands alone."""
    site = soundscapes["site"]
    day = soundscapes["day"]
    groups = {"site": site, "day": (site + " " + day).where(day != "", ""), "file": soundscapes["id"]}
    chosen = groups[group_by or default_grouping(soundscapes)]
    return chosen.where(chosen != "", soundscapes["id"])
