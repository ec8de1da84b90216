"""A blend's score beside what guessing gives."""

import numpy as np

from kitlib.ensemble.oof import OutOfFold
from kitlib.ensemble.tuning import class_skill, is_chance
from kitlib.inference.blend import Blend


def against_chance(blend: Blend, oof: OutOfFold) -> str:
    """The blend in words, with the score of saying "no call" in every window, and a warning if it does no better."""
    if blend.report.get("score") is None:
        return str(blend)
    shape = (oof.files["count"].sum(), len(blend.classes))
    chance = oof.score(np.zeros(shape, bool if oof.decides else float))
    text = f"{blend}\nChance gives {chance:.3f}."
    all_guess = all(is_chance(oof, class_skill(oof, oof.scores(member, blend.rule))) for member in oof.members)
    if blend.report["score"] > chance and not all_guess:
        return text
    return (
        f"{text}\nWARNING: these files do not show that the model is better than chance. "
        "Give it more minutes or a GPU. If that does not help, check the labels with 01_eda."
    )
