"""Recompute the manual's figures, and print them as Markdown tables.

    python benchmarks/run.py CORPORA RESULTS [PART...]

CORPORA holds the folders that corpora.py renders, named as in `drums-0`. Runs and predictions are stored in RESULTS,
and only what is missing there is computed. After a change to the library, delete RESULTS/congater; RESULTS/rivals
takes about an hour and stays valid. Training times are processor seconds, so measure them without a GPU.
"""

import argparse
from pathlib import Path

import accuracy
import adapting
import figure
import other_tasks
import speakers
import speed
import speed_of_paper
import torch
import transcripts
from study import Study

USUAL_PARTS = {
    "accuracy": accuracy.over_seeds,
    "rivals": accuracy.beside_rivals,
    "backbones": accuracy.larger_backbones,
    "own-head": accuracy.own_head,
    "figure": figure.dial_figure,
    "own-models": accuracy.own_models,
    "tags-and-numbers": other_tasks.tags_and_numbers,
    "adapt": adapting.new_recorders,
    "speakers": speakers.new_speakers,
    "inference": speed.inference,
    "commands": speed.commands,
}
FURTHER_PARTS = {
    "unnamed": speakers.unnamed_content,
    "transcripts": transcripts.transcripts,
    "memory": speed.memory,
    "paper-inference": speed_of_paper.paper_inference,
    "paper-training": speed_of_paper.paper_training,
}
PARTS = USUAL_PARTS | FURTHER_PARTS


def main() -> None:
    """Run the parts that the command line names."""
    descriptions = [f"  {name:18}{part.__doc__}" for name, part in PARTS.items()]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["parts:", *descriptions]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("corpora", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("parts", nargs="*", help=f"by default {', '.join(USUAL_PARTS)}")
    parser.add_argument("--only", nargs="+", metavar="CORPUS", help="leave out a part's other corpora")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--threads", type=int, default=1, help="more than one inflates processor seconds")
    arguments = parser.parse_args()
    for name in arguments.parts:
        if name not in PARTS:
            parser.error(f"there is no part {name}; choose among {', '.join(PARTS)}")

    torch.set_num_threads(arguments.threads)
    study = Study(arguments.corpora, arguments.results, arguments.seeds, arguments.only)
    for name in arguments.parts or USUAL_PARTS:
        torch.manual_seed(0)
        PARTS[name](study)


if __name__ == "__main__":
    main()
