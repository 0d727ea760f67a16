"""A small generated data set in the layout and file format of TAU Urban Acoustic Scenes Mobile."""

from pathlib import Path

import numpy as np
import soundfile

SCENES = (
    "airport",
    "bus",
    "metro",
    "metro_station",
    "park",
    "public_square",
    "shopping_mall",
    "street_pedestrian",
    "street_traffic",
    "tram",
)
CITIES = ("barcelona", "helsinki", "lisbon", "vienna")
SEEN_DEVICES = ("a", "b", "c", "s1", "s2", "s3")
DEVICES = (*SEEN_DEVICES, "s4", "s5", "s6")
RATE = 44_100


def write_tau_folder(folder: Path, *, clips_per_cell: int = 1, edition: int = 2022, rate: int = RATE) -> Path:
    """Write the data set inside `folder` and return its own folder.

    A cell is one scene on one device in one fold: there are 60 in train and 90 in evaluate. As in the real set,
    meta.csv also lists clips that are in no fold (ten here). Clips last 1 s in 2022 and 10 s in 2020.
    """
    root = Path(folder) / f"TAU-urban-acoustic-scenes-{edition}-mobile-development"
    (root / "audio").mkdir(parents=True)
    (root / "evaluation_setup").mkdir()
    rng = np.random.default_rng(0)
    time = np.arange(rate * (1 if edition == 2022 else 10)) / rate
    cells = {"train": SEEN_DEVICES, "evaluate": DEVICES, "unused": ("s4",)}
    folds: dict[str, list[list[str]]] = {fold: [] for fold in cells}
    for fold_number, (fold, devices) in enumerate(cells.items()):
        for scene_number, scene in enumerate(SCENES):
            tone = 0.2 * np.sin(2 * np.pi * 300 * 1.35**scene_number * time)
            for device in devices:
                device_number = DEVICES.index(device)
                for segment in range(1 if fold == "unused" else clips_per_cell):
                    city = CITIES[(scene_number + device_number + segment) % len(CITIES)]
                    identifier = f"{city}-{100 * fold_number + scene_number}"
                    second = f"-{segment % 10}" if edition == 2022 else ""
                    name = f"audio/{scene}-{identifier}-{segment}{second}-{device}.wav"
                    noise = rng.normal(0, 0.03, len(time))
                    coloured = noise + (device_number / 4 - 1) * np.roll(noise, 1)
                    soundfile.write(root / name, tone + coloured, rate, subtype="PCM_24")
                    folds[fold].append([name, scene, identifier, device])

    def write(name: str, rows: list[list[str]], width: int) -> None:
        header = ["filename", "scene_label", "identifier", "source_label"]
        (root / name).write_bytes("".join("\t".join(row[:width]) + "\r\n" for row in [header, *sorted(rows)]).encode())

    write("meta.csv", [row for rows in folds.values() for row in rows], 4)
    write("evaluation_setup/fold1_train.csv", folds["train"], 2)
    write("evaluation_setup/fold1_evaluate.csv", folds["evaluate"], 2)
    write("evaluation_setup/fold1_test.csv", folds["evaluate"], 1)
    return root
