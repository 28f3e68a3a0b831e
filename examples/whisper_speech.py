"""Fine-tunes Whisper-tiny on recordings and their transcripts.

    python examples/whisper_speech.py [FOLDER]

FOLDER has audio files of up to 30 s, each with its transcript beside it under the same name with ".txt". Without it,
espeak-ng first speaks some radio call signs, which the model learns to write as "B 7 D". Needs torch, transformers and
the extra `audio`. The model is downloaded from Hugging Face.
"""

import argparse
import random
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperTokenizer

import dataservice as ds
from dataservice import audio

MODEL = "openai/whisper-tiny"
IGNORED_LABEL = -100
HELD_OUT = 2
WORDS = {"A": "alpha", "B": "bravo", "C": "charlie", "D": "delta", "2": "two", "4": "four", "7": "seven"}


def write_recordings(folder):
    rng = random.Random(0)
    for number in range(32):
        signs = rng.choices(list(WORDS), k=3)
        spoken = " ".join(WORDS[sign] for sign in signs)
        subprocess.run(["espeak-ng", "-w", folder / f"{number:02}.wav", spoken], check=True)
        (folder / f"{number:02}.txt").write_text(" ".join(signs))


def collate(samples):
    """Pads the transcripts to the longest in the batch."""
    longest = max(len(tokens) for _, tokens in samples)
    labels = [np.pad(tokens, (0, longest - len(tokens)), constant_values=IGNORED_LABEL) for _, tokens in samples]
    return {"input_features": np.stack([features for features, _ in samples]), "labels": np.stack(labels)}


def prepare(recording):
    path, tokens = recording
    return audio.log_mel(audio.decode(path, rate=16_000)), np.array(tokens)


def report(model, tokenizer, batch, when):
    model.eval()
    with torch.no_grad():
        loss = model(**batch).loss
        tokens = model.generate(batch["input_features"][:1], language="english", task="transcribe", max_length=64)
    wanted = tokenizer.decode(batch["labels"][0][batch["labels"][0] != IGNORED_LABEL], skip_special_tokens=True)
    written = tokenizer.decode(tokens[0], skip_special_tokens=True)
    print(f"{when}: test loss {loss:.2f}, writes {written!r} for {wanted!r}")


def train(folder, steps, batch_size):
    tokenizer = WhisperTokenizer.from_pretrained(MODEL, language="english", task="transcribe")
    paths = sorted(path for path in folder.iterdir() if path.suffix != ".txt")
    # The model adds the first token of each transcript itself.
    recordings = [(str(path), tokenizer(path.with_suffix(".txt").read_text().strip()).input_ids[1:]) for path in paths]
    testing = ds.Dataset.from_sequence(recordings[:HELD_OUT]).map(prepare).batch(HELD_OUT, collate=collate)
    test_batch = {name: torch.from_numpy(values) for name, values in testing[0].items()}
    training = ds.Dataset.from_sequence(recordings[HELD_OUT:]).shuffle().repeat().map(prepare)
    training = training.batch(batch_size, collate=collate).take(steps)

    torch.manual_seed(0)
    model = WhisperForConditionalGeneration.from_pretrained(MODEL)
    model.freeze_encoder()  # which makes the example quick on a CPU
    optimizer = torch.optim.AdamW([weights for weights in model.parameters() if weights.requires_grad], 5e-5)
    report(model, tokenizer, test_batch, "before")
    model.train()
    with training.distribute(framework="torch") as loader:
        for step, batch in enumerate(loader, 1):
            optimizer.zero_grad()
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            print(f"step {step}: loss {loss.item():.2f}")
    report(model, tokenizer, test_batch, "after")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.folder is None:
            write_recordings(Path(scratch))
        train(options.folder or Path(scratch), options.steps, options.batch_size)
