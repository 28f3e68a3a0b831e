"""Random clips through dataservice, and through torchcodec under DataLoader.

    python benchmarks/video.py FOLDER --make-from VIDEO...    # once; needs the ffmpeg program
    python benchmarks/video.py FOLDER                         # needs torchcodec, torchvision and psutil

The videos are made as Kinetics is usually stored: 10 s at 30 frames a second, 340 x 256, by x264 with its defaults.
A clip is 16 frames at a stride of 4 from any start, with one random resized crop to 224 x 224 and a random flip.
Batches are uint8 tensors of 8 clips. Every loader has one worker for each core.
"""

import subprocess
from pathlib import Path

import media_rounds

VIDEOS = 24
VIDEO_FRAMES = 300
FRAMES = 16
STRIDE = 4
SIDE = 224
BATCH = 8


def make(folder, sources):
    folder.mkdir(parents=True)
    for number in range(VIDEOS):
        source = ["-stream_loop", "-1", "-i", sources[number % len(sources)], "-ss", str(number // len(sources))]
        shape = ["-vf", "fps=30,scale=340:256", "-frames:v", str(VIDEO_FRAMES), "-pix_fmt", "yuv420p"]
        subprocess.run(["ffmpeg", "-v", "error", *source, "-an", *shape, folder / f"{number:02}.mp4"], check=True)


def with_torchcodec(paths, seek_mode):
    from torch.utils.data import DataLoader
    from torchcodec.decoders import VideoDecoder
    from torchvision.transforms import v2

    span = (FRAMES - 1) * STRIDE + 1
    lengths = [len(VideoDecoder(path)) for path in paths]
    clips = [(path, start) for path, length in zip(paths, lengths, strict=True) for start in range(length - span + 1)]
    transform = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()])

    class Clips:
        def __getitem__(self, index):
            path, start = clips[index]
            decoder = VideoDecoder(path, seek_mode=seek_mode, num_ffmpeg_threads=1)
            return transform(decoder.get_frames_in_range(start, start + span, STRIDE).data)

    return DataLoader(Clips(), BATCH, sampler=media_rounds.endless_order(len(clips)), num_workers=media_rounds.CORES)


def with_dataservice(paths):
    import dataservice as ds
    from dataservice import image

    transform = image.Compose([image.RandomResizedCrop(SIDE), image.RandomHorizontalFlip()])
    clips = ds.Dataset.from_video_clips(paths, FRAMES, stride=STRIDE, step=1).shuffle().repeat()
    batches = clips.random_map(lambda clip, rng: transform.apply_to_clip(clip["frames"], rng)).batch(BATCH)
    return batches.distribute(framework="torch")


LOADERS = {
    "torchcodec": lambda paths: with_torchcodec(paths, "exact"),
    "torchcodec-approximate": lambda paths: with_torchcodec(paths, "approximate"),
    "dataservice": with_dataservice,
}


def check(batch):
    assert batch.shape[:2] == (BATCH, FRAMES)
    assert sorted(batch.shape[2:]) == [3, SIDE, SIDE]
    assert batch.numpy().ravel("K")[::4096].sum()  # reads each page, as a training step would


if __name__ == "__main__":
    parser = media_rounds.parser(__doc__, LOADERS)
    parser.add_argument("--make-from", nargs="+", type=Path, metavar="VIDEO")
    options = parser.parse_args()
    if options.make_from:
        make(options.folder, options.make_from)
    else:
        media_rounds.run(options, LOADERS, check, "clips")
