"""Folds that keep recordists, and sites, apart. They depend on the tables alone, never on a seed."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

ALWAYS_TRAIN = -1
MIN_SITES = 3
Fold = int | str  # a number, or "all" for a final refit


def recording_folds(recordings: pd.DataFrame, n_folds: int) -> np.ndarray:
    """A fold per focal recording, with each class spread as evenly as whole recordists allow.

    Copies of one recording share a fold. Where a class would lie in a single fold, one of its recordists
    gets `ALWAYS_TRAIN`, so that every fold trains on every class.
    """
    if recordings.empty:
        return np.zeros(0, int)
    groups = recordist_groups(recordings)
    labels = pd.factorize(recordings["primary_label"], sort=True)[0]
    counts = sparse.csr_array((np.ones(len(groups)), (groups, labels)))
    sizes, totals = counts.sum(axis=1), counts.sum(axis=0)
    filled, load, fold_of = np.zeros((n_folds, len(totals))), np.zeros(n_folds), np.zeros(len(sizes), int)
    for group in np.argsort(-sizes, kind="stable"):
        span = slice(counts.indptr[group], counts.indptr[group + 1])
        present = counts.indices[span]
        share = counts.data[span] / totals[present]
        fold = np.lexsort((load, (filled[:, present] * share).sum(axis=1).round(12)))[0]
        filled[fold, present] += share
        load[fold] += sizes[group]
        fold_of[group] = n_folds - 1 - fold  # the largest recordist goes last, so that fold 0 is a typical one
    by_class = counts.tocsc()
    for owners in np.split(by_class.indices, by_class.indptr[1:-1]):
        if len(set(fold_of[owners])) == 1:
            fold_of[owners[sizes[owners].argmin()]] = ALWAYS_TRAIN
    return fold_of[groups]


def recordist_groups(recordings: pd.DataFrame) -> np.ndarray:
    """Number the sets of recordings that share a recordist or an id. An unnamed recordist joins nothing."""
    if recordings.empty:
        return np.zeros(0, int)
    ids = pd.factorize(recordings["id"], sort=True)[0]
    names = recordings["author"].str.lower()
    authors = pd.factorize(names.where(~names.isin(["", "unknown"])), sort=True)[0]
    named, first_author = authors >= 0, ids.max() + 1
    nodes = first_author + authors.max() + 1
    links = sparse.coo_array((np.ones(named.sum()), (ids[named], first_author + authors[named])), shape=(nodes, nodes))
    return connected_components(links, directed=False)[1][ids]


def unseen(files: pd.DataFrame, seen: frozenset[str]) -> np.ndarray:
    """A mask of the `files` (`id`, `group`) of whose group no recording is among `seen`."""
    return ~files["group"].isin(files["group"][files["id"].isin(seen)]).to_numpy()


def validation_sample(recordings: pd.DataFrame, most: int) -> pd.DataFrame:
    """The held-out recordings that validate, in training and out of fold alike."""
    return recordings.sample(frac=1, random_state=0)[:most]


def soundscape_groups(soundscapes: pd.DataFrame) -> pd.Series:
    """What is held out together: a site, or a site's day where fewer than three sites are labelled.

    A file whose name gives neither stands alone.
    """
    site, day = soundscapes["site"], soundscapes["day"]
    if site[soundscapes["labelled"]].nunique() >= MIN_SITES:
        return site.where(site != "", soundscapes["id"])
    return (site + " " + day).where(day != "", soundscapes["id"])


def unseen_groups(soundscapes: pd.DataFrame, seen: frozenset[str]) -> list[str]:
    """The labelled sites, or days of a site, of which no recording is among `seen`."""
    return sorted(set(soundscapes["group"][unseen(soundscapes, seen) & soundscapes["labelled"]]))


def held_out_soundscapes(soundscapes: pd.DataFrame, fold: Fold, n_folds: int) -> np.ndarray:
    """A mask of the soundscapes, labelled or not, that `fold` must not train on.

    With fewer labelled groups than folds, the groups repeat: of four sites, folds 0 and 4 hold out the same.
    """
    groups = soundscape_groups(soundscapes)
    sizes = groups[soundscapes["labelled"]].value_counts().sort_index()
    if isinstance(fold, str) or sizes.empty:
        return np.zeros(len(soundscapes), bool)
    load, held = np.zeros(min(n_folds, len(sizes))), []
    for group, size in sizes.sort_values(ascending=False, kind="stable").items():
        lightest = load.argmin()
        load[lightest] += size
        if lightest == (fold + 1) % len(load):  # the largest group goes last, as for recordists
            held.append(group)
    return groups.isin(held).to_numpy()
