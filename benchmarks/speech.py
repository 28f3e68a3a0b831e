"""Whisper's features through dataservice, and through Hugging Face's datasets and extractor under DataLoader.

    python benchmarks/speech.py FOLDER --make flac    # or mp3; once; needs the espeak-ng and ffmpeg programs
    python benchmarks/speech.py FOLDER                # needs datasets, torchcodec, transformers and psutil

The recordings are synthetic speech with a little noise. FLAC files last about 12 s, as LibriSpeech's do, at 22.05 kHz.
MP3 files last about 5 s at 48 kHz, as Common Voice's do. Each is decoded, resampled to 16 kHz, and turned into
80 x 3000 log-mel features. Batches are tensors of 16. Every loader has one worker for each core.
"""

import random
import subprocess

import media_rounds

RECORDINGS = 128
RATE = 16_000
BATCH = 16
KINDS = {"flac": (38, ["-ar", "22050", "-sample_fmt", "s16"]), "mp3": (16, ["-ar", "48000", "-b:a", "64k"])}
"""The average number of words, and FFmpeg's options."""
TEXT = "the morning train left the station before anyone had counted seven heavy boxes of yellow paper on the platform"


def make(folder, kind):
    folder.mkdir(parents=True)
    rng = random.Random(0)
    words, options = KINDS[kind]
    for number in range(RECORDINGS):
        text = " ".join(rng.choices(TEXT.split(), k=round(words * rng.uniform(0.6, 1.4))))
        speech = subprocess.run(["espeak-ng", "--stdout", text], capture_output=True, check=True).stdout
        noise = ["-filter_complex", f"anoisesrc=a=0.004:r=22050:seed={number}[noise];[0][noise]amix=duration=first"]
        command = ["ffmpeg", "-v", "error", "-i", "-", *noise, *options, folder / f"{number:03}.{kind}"]
        subprocess.run(command, input=speech, check=True)


def under_dataloader(samples_of, count):
    from torch.utils.data import DataLoader
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor()

    class Features:
        def __getitem__(self, index):
            return extractor(samples_of(index), sampling_rate=RATE).input_features[0]

    return DataLoader(Features(), BATCH, sampler=media_rounds.endless_order(count), num_workers=media_rounds.CORES)


def with_datasets(paths):
    import datasets

    table = datasets.Dataset.from_dict({"audio": list(map(str, paths))})
    table = table.cast_column("audio", datasets.Audio(sampling_rate=RATE))
    return under_dataloader(lambda index: table[index]["audio"]["array"], len(paths))


def with_soundfile(paths):
    """The libraries that datasets decoded with before it took torchcodec."""
    import soundfile
    import soxr

    return under_dataloader(
        lambda index: soxr.resample(*soundfile.read(paths[index], dtype="float32"), RATE), len(paths)
    )


def with_dataservice(paths):
    import dataservice as ds
    from dataservice import audio

    files = ds.Dataset.from_files(paths).shuffle().repeat()
    features = files.map(lambda file: audio.log_mel(audio.decode(file["data"], rate=RATE)))
    return features.batch(BATCH).distribute(framework="torch")


LOADERS = {"huggingface": with_datasets, "huggingface-soundfile": with_soundfile, "dataservice": with_dataservice}


def check(batch):
    assert batch.shape == (BATCH, 80, 3000)
    assert (batch.numpy()[:, :, ::100].std(axis=(1, 2)) > 0).all()  # reads each page, as a training step would


if __name__ == "__main__":
    parser = media_rounds.parser(__doc__, LOADERS)
    parser.add_argument("--make", choices=KINDS)
    parser.set_defaults(seconds=3)
    options = parser.parse_args()
    if options.make:
        make(options.folder, options.make)
    else:
        media_rounds.run(options, LOADERS, check, "recordings")
