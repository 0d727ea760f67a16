"""The README's figure: what the dial does to a user's own head on real microphones."""

import pandas as pd
from accuracy import logistic_line
from matplotlib.figure import Figure
from study import Study

BLUE = "#0072b2"
ORANGE = "#d55e00"
GREY = "#666666"


def dial_figure(study: Study) -> None:
    """Draw accuracy and leakage against ω on `drums`, as means over the seeds, into RESULTS/dial.png."""
    points = pd.DataFrame([point for draw in study.draws("drums") for point in logistic_line(draw)])
    percent = 100 * points.groupby("ω").mean()

    figure = Figure((9, 3.4), layout="constrained")
    accuracy, leakage = figure.subplots(1, 2)
    accuracy.plot(percent["Seen"], "o-", color=GREY, label="The 5 microphones of training")
    accuracy.plot(percent["Unseen"], "o-", color=BLUE, label="6 unseen microphones")
    accuracy.set(title="Which drum was hit?", ylabel="Accuracy, %", ylim=(70, 100))
    accuracy.legend(loc="lower right", frameon=False)
    leakage.plot(percent["Leakage"], "o-", color=ORANGE, label="A probe on the embedding")
    leakage.plot(percent["Its chance"], ":", color=GREY, label="Chance")
    leakage.set(title="Which microphone heard it?", ylabel="Leakage, %", ylim=(0, None))
    leakage.legend(frameon=False)
    for panel in (accuracy, leakage):
        panel.set_xlabel("ω")
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(study.results / "dial.png", dpi=130)
