"""Folds belong to the work folder, and two groupings share it without mixing or leaking."""

import dataclasses
import json

import pandas as pd
import pytest

import kitlib
from kitlib import KitError, workspace
from kitlib.competition.split import with_folds
from kitlib.ensemble.tuning import halves

BRIEF = kitlib.get_recipe("demo", steps=2, batch_size=2, validation_clips=2, backgrounds=12)


@pytest.fixture(scope="module")
def both(demo, tmp_path_factory):
    """A work folder that began by site, with fold 0 by site and folds 0 and 1 by day."""
    work = tmp_path_factory.mktemp("groupings")
    kitlib.train(demo, BRIEF, work / "runs/site")
    for fold in (0, 1):
        kitlib.train(demo, BRIEF, work / f"runs/day{fold}", fold=fold, group_by="day")
    return work, {run.name: run for run in kitlib.find_runs(work)}


def test_runs_are_scored_and_blended_within_one_grouping(demo, both):
    work, runs = both
    by_site, by_day = (kitlib.predict_oof(demo, list(runs.values()), work, group_by=name) for name in ("", "day"))
    assert [member.name for member in [*by_site.members, *by_site.unscored]] == ["site"]
    assert str(by_site).endswith("(S02), new sites") and "not split by site" in by_site.notes[0]
    assert [member.name for member in by_day.members] == ["day0 +1 folds"]
    assert "new days at known sites" in str(kitlib.search(by_day)) and by_day.files["site"].nunique() == 3
    assert set(by_day.files["group"]) < {file["group"] for file in by_day.call_rates}
    assert all(by_day.files["site"][half].nunique() == 3 for half in halves(by_day))
    assert "Not split by site" in str(kitlib.compare(demo, list(runs.values()), "day0", "site", work))
    assert list(kitlib.run_table(demo, list(runs.values()), work)["group_by"]) == ["day", "day", "site"]
    with pytest.raises(KitError, match="is split by file"):
        kitlib.predict_oof(demo, list(runs.values()), work, group_by="file")


def test_the_best_pair_keeps_to_one_fold_of_one_grouping():
    rows = {
        "refit": (None, None, "all", "site"),
        "by day": (0.99, 1, 0, "day"),
        "best": (0.9, 2, 0, "site"),
        "other fold": (0.85, 3, 1, "site"),
        "second": (0.8, 4, 0, "site"),
        "outside": (0.7, 5, None, ""),
    }
    table = pd.DataFrame.from_dict(rows, "index", columns=["AUC", "own metric", "fold", "group_by"])
    assert kitlib.best_pair(table, "site") == ["outside", "second"]
    table = table.drop(columns="own metric")
    assert kitlib.best_pair(table, "site") == ["best", "second"]
    assert kitlib.best_pair(table.drop("outside"), "day") == ["by day"]


def test_weights_ship_two_groupings_and_the_review_keeps_to_the_one_that_scored(demo, both, tmp_path):
    work, runs = both
    weights = {"site": 1, "day0": 1}
    oof = kitlib.predict_oof(demo, list(runs.values()), work, members=list(weights), group_by="day")
    blend = kitlib.search(oof, weights=weights)
    assert {member.name: bool(member.scored_by) for member in blend.members} == {"site": False, "day0": True}
    blend.save(tmp_path / "blend.json")
    assert str(kitlib.review(demo, list(runs.values()), work, tmp_path / "blend.json").oof) == str(oof)


@pytest.mark.parametrize("way", ["weights", "teacher", "pseudo_labels"])
def test_what_was_learnt_by_another_grouping_is_never_scored(demo, both, way, capsys):
    work, runs = both
    source = runs["site"].folder
    recipe = BRIEF
    if way == "pseudo_labels":
        source = kitlib.pseudo_label(demo, [runs["site"]], ["site"], work_dir=work).save(work / "labels")
        recipe = BRIEF.replace(pseudo_share=0.25)
    student = kitlib.train(demo, recipe, work / f"runs/{way}", group_by="day", **{way: source})
    assert "holds out 3 labelled soundscapes by day, but only 1 are new" in capsys.readouterr().out
    assert list(kitlib.predict_oof(demo, [student], work).files["site"]) == ["S02"]


def test_a_run_keeps_its_grouping(demo, both):
    _, runs = both
    assert kitlib.train(demo, BRIEF, runs["day0"].folder).info == runs["day0"].info
    with pytest.raises(KitError, match="group_by 'day' -> 'site'"):
        kitlib.train(demo, BRIEF, runs["day0"].folder, group_by="site")
    with pytest.raises(KitError, match="group_by 'days'"):
        kitlib.train(demo, BRIEF, runs["day0"].folder, group_by="days")


def test_a_folder_keeps_the_split_that_it_began_with(demo, tmp_path):
    assert workspace.preview_folds(demo, tmp_path, "day").group_by == "day" and not (tmp_path / "folds.csv").exists()
    first = with_folds(demo, 4, tmp_path / "folds.csv", "file")
    with_folds(demo, 2, tmp_path / "folds.csv", "site")
    run = kitlib.train(demo, BRIEF, tmp_path / "runs/a", fold=3)
    oof = kitlib.predict_oof(demo, [run], tmp_path)
    assert list(oof.files["id"]) == list(first.soundscapes.query("fold == 3")["id"]) and str(oof).endswith("new files")


def test_every_named_recipe_takes_the_work_folders_folds():
    assert not any(recipe.n_folds for recipe in kitlib.recipes.RECIPES.values())


def test_a_released_folder_with_two_splits_keeps_each_recipe_on_its_own(demo, tmp_path):
    recipes = {3: BRIEF, 10: BRIEF.replace(pooling="max")}
    for n_folds, recipe in recipes.items():
        path = kitlib.train(demo, recipe.replace(n_folds=n_folds), tmp_path / f"runs/{n_folds}").folder / "run.json"
        stored = {
            key: value for key, value in json.loads(path.read_text()).items() if key not in ("n_folds", "group_by")
        }
        path.write_text(json.dumps(stored))
    pd.read_csv(tmp_path / "folds.csv").drop(columns="group_by").to_csv(tmp_path / "folds.csv", index=False)
    table = (tmp_path / "folds.csv").read_text()
    old = kitlib.train(demo, recipes[10], tmp_path / "runs/10")
    new = kitlib.train(demo, recipes[10], tmp_path / "runs/next", fold=1)
    assert (new.info["n_folds"], new.info["family"]) == (10, old.info["family"])
    assert (tmp_path / "folds.csv").read_text() == table
    before = with_folds(demo, 10, tmp_path / "folds.csv").soundscapes
    with_folds(demo, 10, tmp_path / "folds.csv", "day")
    assert with_folds(demo, 10, tmp_path / "folds.csv").soundscapes.equals(before)


def test_a_teams_split_by_file_is_used_when_that_is_asked_for(demo, tmp_path):
    competition = dataclasses.replace(demo, soundscapes=demo.soundscapes.assign(day="20260101"))
    folds = [1, 0] * 6
    names = [*demo.recordings["id"], *demo.soundscapes["id"]]
    table = pd.DataFrame({"filename": names, "fold": [*demo.recordings["group"] % 2, *folds]})
    table.to_csv(tmp_path / "folds.csv", index=False)
    assert list(workspace.preview_folds(competition, tmp_path, "file").soundscapes["fold"]) == folds
    assert len(kitlib.unjudged_classes(workspace.preview_folds(competition, tmp_path))) == len(demo.classes)


def test_a_specialists_other_classes_are_blank_in_the_review(demo, trained, tmp_path):
    frogs = kitlib.train(demo, BRIEF.replace(taxa=["Amphibia"]), tmp_path / "runs/frogs")
    first = kitlib.Run.open(trained / "runs/first")
    table = kitlib.review(demo, [first, frogs], tmp_path, tmp_path / "none.json").class_table()
    assert list(table["AUC of frogs"].dropna().index) == ["0123"] and table["AUC"].notna().all()
    alone = kitlib.review(demo, [frogs], tmp_path, tmp_path / "none.json")
    assert list(alone.class_table()["AUC"].dropna().index) == ["0123"] and set(alone.misses()["class"]) == {"0123"}
