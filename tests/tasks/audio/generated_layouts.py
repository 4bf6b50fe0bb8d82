"""Generated miniatures of published datasets: their file names and tables, without their audio."""

import itertools
import zlib
from dataclasses import dataclass, field

import numpy as np
import soundfile


@dataclass(frozen=True)
class Layout:
    name: str  # as it is recognized
    clips: dict[str, tuple[str, str | None]]  # the expected label and group, by path
    files: dict[str, str] = field(default_factory=dict)  # the text of every other file
    test_paths: frozenset[str] = frozenset()  # of the official test split, or of the last fold

    def write(self, root, with_audio=False):
        write_clips(root, self.clips, with_audio)
        write_files(root, self.files)
        return root


def write_files(root, texts):
    for path, text in texts.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text, encoding="utf-8", newline="")


def write_clips(root, paths, with_audio=False):
    """Write empty files, or 16-bit WAV data of generated noise under any extension."""
    write_files(root, dict.fromkeys(paths, ""))
    for path in paths if with_audio else ():
        generator = np.random.default_rng(zlib.crc32(path.encode()))
        soundfile.write(root / path, generator.normal(0, 0.1, 800), 8000, format="WAV")


def _make_esc10():
    clips = {}
    for (index, label), fold, source, take in itertools.product(
        enumerate(["001 - Dog bark", "002 - Rain"]), range(1, 6), range(2), "AB"
    ):
        group = f"{fold}0{index}{source}"
        clips[f"{label}/{fold}-{group}-{take}.ogg"] = (label, group)
    files = {"README.txt": "".join(f"{path}\n" for path in clips)}
    return Layout("ESC-10", clips, files, frozenset(path for path in clips if "/5-" in path))


def _make_esc50(with_table):
    clips = {}
    table = "filename,fold,target,category,esc10,src_file,take\n"
    for (target, label), fold, source, take in itertools.product(
        {0: "dog", 13: "crickets", 49: "hand_saw"}.items(), range(1, 6), range(2), "AB"
    ):
        group = f"{fold}{target:02}{source}"
        name = f"{fold}-{group}-{take}-{target}.wav"
        clips[f"audio/{name}" if with_table else name] = (label, group)
        table += f"{name},{fold},{target},{label},False,{group},{take}\n"
    files = {"meta/esc50.csv": table, "meta/esc50-human.xlsx": ""} if with_table else {}
    test_paths = frozenset(path for path, (_, group) in clips.items() if group.startswith("5"))
    return Layout("ESC-50", clips, files, test_paths)


def _make_urbansound8k(with_table):
    clips = {}
    table = "slice_file_name,fsID,start,end,salience,fold,classID,class\n"
    for (class_id, label), fold, index in itertools.product(
        {0: "air_conditioner", 9: "street_music"}.items(), range(1, 11), range(2)
    ):
        group = f"{fold}00{class_id}"
        name = f"{group}-{class_id}-0-{index}.wav"
        clips[f"audio/fold{fold}/{name}"] = (label, group)
        table += f"{name},{group},0,4,1,{fold},{class_id},{label}\n"
    files = {"metadata/UrbanSound8K.csv": table} if with_table else {}
    return Layout("UrbanSound8K", clips, files, frozenset(path for path in clips if "fold10" in path))


def _make_speech_commands():
    speakers = [f"{zlib.crc32(bytes([index])):08x}" for index in range(10)]
    fields = itertools.product(("go", "stop"), speakers, range(2))
    clips = {f"{word}/{speaker}_nohash_{take}.wav": (word, speaker) for word, speaker, take in fields}
    test_paths = [path for path in clips if clips[path][1] in speakers[:2]]
    validation_paths = [path for path in clips if clips[path][1] in speakers[2:5]]
    files = {
        "testing_list.txt": "\n".join(test_paths) + "\n",
        "validation_list.txt": "\n".join(validation_paths) + "\n",
        "_background_noise_/pink_noise.wav": "",
        "_background_noise_/README.md": "",
    }
    return Layout("Speech Commands", clips, files, frozenset(test_paths))


def _make_fsdd():
    fields = list(itertools.product("07", ("george", "theo"), (0, 4, 5, 10, 14, 21, 40, 49)))
    clips = {f"recordings/{digit}_{speaker}_{index}.wav": (digit, None) for digit, speaker, index in fields}
    test_paths = frozenset(path for path, (*_, index) in zip(clips, fields, strict=True) if index < 5)
    return Layout("Free Spoken Digit Dataset", clips, {"metadata.py": ""}, test_paths)


def _make_ravdess():
    fields = itertools.product({"01": "neutral", "08": "surprised"}.items(), range(1, 11), (1, 2))
    clips = {
        f"Actor_{actor:02}/03-01-{code}-01-01-0{repetition}-{actor:02}.wav": (label, f"{actor:02}")
        for (code, label), actor, repetition in fields
    }
    return Layout("RAVDESS", clips)


def _make_crema_d():
    fields = itertools.product({"ANG": "anger", "SAD": "sad"}.items(), range(1031, 1041), ("DFA", "IEO"))
    clips = {
        f"AudioWAV/{actor}_{sentence}_{code}_XX.wav": (label, str(actor))
        for (code, label), actor, sentence in fields
    }
    clips["AudioWAV/1040_ITH_SAD_X.wav"] = ("sad", "1040")
    stems = [path.removeprefix("AudioWAV/").removesuffix(".wav") for path in clips]
    files = {f"AudioMP3/{stem}.mp3": "" for stem in stems}
    files["SentenceFilenames.csv"] = "Stimulus_Number,Filename\n" + "".join(f"1,{stem}\n" for stem in stems)
    return Layout("CREMA-D", clips, files)


def _make_tau(with_lists):
    clips = {}
    tables = {
        "meta.csv": "filename\tscene_label\tidentifier\tsource_label\n",
        "evaluation_setup/fold1_train.csv": "filename\tscene_label\n",
        "evaluation_setup/fold1_evaluate.csv": "filename\tscene_label\n",
        "evaluation_setup/fold1_test.csv": "filename\n",
    }
    test_paths = set()
    for (index, label), location, device in itertools.product(
        enumerate(("bus", "metro_station")), range(10), ("a", "s1")
    ):
        group = f"lisbon-1{index}{location}"
        path = f"audio/{label}-{group}-40{location}-{device}.wav"
        clips[path] = (label, group)
        tables["meta.csv"] += f"{path}\t{label}\t{group}\t{device}\n"
        list_name = "evaluate" if location < 3 else "train"
        tables[f"evaluation_setup/fold1_{list_name}.csv"] += f"{path}\t{label}\n"
        if location < 3:
            tables["evaluation_setup/fold1_test.csv"] += f"{path}\n"
            test_paths.add(path)
    if with_lists:
        return Layout("TAU Urban Acoustic Scenes", clips, tables, frozenset(test_paths))
    return Layout("TAU Urban Acoustic Scenes", clips)


LAYOUTS = {
    "tau": _make_tau(with_lists=True),
    "tau_audio": _make_tau(with_lists=False),
    "esc10": _make_esc10(),
    "esc50": _make_esc50(with_table=True),
    "esc50_audio": _make_esc50(with_table=False),
    "urbansound8k": _make_urbansound8k(with_table=True),
    "urbansound8k_audio": _make_urbansound8k(with_table=False),
    "speech_commands": _make_speech_commands(),
    "fsdd": _make_fsdd(),
    "ravdess": _make_ravdess(),
    "crema_d": _make_crema_d(),
}
