"""A Hugging Face Trainer that takes a loader for a dataset, and resumes it without replay."""

import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

try:
    import transformers
    from transformers.trainer_utils import has_length
except ImportError as error:
    raise ImportError(
        "dataservice.integrations.huggingface needs Transformers: pip install 'transformers[torch]'"
    ) from error

import dataservice
from dataservice.integrations import versions

__all__ = ["Trainer"]

_STATE_FILE = "dataservice_state.json"


class _OwnEpochs:
    """Hides `set_epoch`. Without a length, the Trainer calls whichever epoch it resumes in epoch 0."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Hugging Face's `Trainer`, which also takes a loader wherever it takes a dataset.

    The training loader's state is stored in each checkpoint as `dataservice_state.json`, so that
    `train(resume_from_checkpoint=True)` goes on in mid-epoch without reading the earlier batches. A checkpoint without
    that file raises `FailedPrecondition`, unless `ignore_data_skip=True` is set.

    - A loader's batches go to the model as they are, so `data_collator` and the `dataloader_*` arguments do nothing.
      Set `per_device_train_batch_size` to the loader's batch size, for the logged rates.
    - A loader without a length needs `max_steps`.
    - On several ranks, evaluation needs equal shapes. Evaluate with a dataset, a `ds.DataLoader` without
      `num_consumers`, or a loader with `num_consumers=1`.
    - To extend another trainer, list this class first: `class Mine(Trainer, Seq2SeqTrainer)`.

    Examples:
        >>> import torch
        >>> from transformers import TrainingArguments
        >>> from dataservice.integrations.huggingface import Trainer
        >>> class Model(torch.nn.Linear):
        ...     def forward(self, features):
        ...         return {"loss": super().forward(features).square().mean()}
        >>> loader = ds.DataLoader([{"features": torch.ones(3)}] * 16, batch_size=8, num_workers=0)
        >>> arguments = TrainingArguments("run", num_train_epochs=1, use_cpu=True, disable_tqdm=True, report_to=[])
        >>> result = Trainer(Model(3, 1), arguments, train_dataset=loader).train()
        {'train_runtime': ...}
        >>> result.global_step
        2

    Args:
        *args: The arguments of `transformers.Trainer`.
        **kwargs: The keywords of `transformers.Trainer`. `train_dataset` and `eval_dataset` may be a `ds.DataLoader`
            or the loader of `Dataset.distribute`.

    Raises:
        FailedPrecondition: The installed Transformers is too old.
    """

    _checkpoint_with_generators: str | None = None
    """That of a resume, until the generators have been restored from it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        versions.check_imported("transformers")
        super().__init__(*args, **kwargs)

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataset, dataservice.Loader):
            return super()._get_dataloader(dataset, *args, **kwargs)
        loader: Any = dataset
        if self.accelerator.num_processes > 1 and not getattr(loader, "_chose_share", True):
            if loader not in self._divided:
                self._divided[loader] = self.accelerator.prepare(loader)
            loader = self._divided[loader]
        return loader if has_length(loader) else _OwnEpochs(loader)

    @functools.cached_property
    def _divided(self) -> dict[Any, Any]:
        """What Accelerate has made of each `ds.DataLoader` that does not deal out its own batches."""
        return {}

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Called by Transformers on a resume. A loader has loaded its own position, so no batches are skipped."""
        if not isinstance(self.train_dataset, dataservice.Loader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        # The Trainer would restore the generators after the first batch, and so undo the draws of a new epoch.
        self._load_rng_state(self._checkpoint_with_generators)
        return dataloader

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._checkpoint_with_generators is not None or not isinstance(self.train_dataset, dataservice.Loader):
            self._checkpoint_with_generators = None
            super()._load_rng_state(checkpoint)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """The Trainer fetches a whole update's batches at once, and saves only when it has used them all."""
        super()._save_optimizer_and_scheduler(output_dir)
        if isinstance(self.train_dataset, dataservice.Loader) and self.args.should_save:
            Path(output_dir, _STATE_FILE).write_text(json.dumps(self.train_dataset.state_dict()))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        self._checkpoint_with_generators = checkpoint
        if checkpoint is None or not isinstance(self.train_dataset, dataservice.Loader):
            return
        may_skip = not self.args.ignore_data_skip
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            self.args.ignore_data_skip = True  # an older Trainer has no other way to leave the skipping to the loader
        if (file := Path(checkpoint, _STATE_FILE)).exists():
            self.train_dataset.load_state_dict(json.loads(file.read_text()))
        elif may_skip:
            raise dataservice.errors.FailedPrecondition(
                f"{checkpoint} has no {_STATE_FILE}, so the loader's position is unknown. "
                "To start its epoch afresh, set ignore_data_skip=True"
            )
