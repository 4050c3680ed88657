"""Keras callbacks."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import keras

from tf_embag.monitoring.table_stats import TableStats
from tf_embag.retraining.change_log import ChangeLog
from tf_embag.retraining.log_files import checked_folder
from tf_embag.training import workers

__all__ = ["SaveChanges", "TableStats"]


class SaveChanges(keras.callbacks.Callback):
    """Writes a `ChangeLog` of the model during `fit`.

    Pass the same callback to each `fit` of a model, and only its first file holds everything.
    When `fit` ends, it saves whatever the last file lacks, including the weights that
    `EarlyStopping(restore_best_weights=True)` or another callback puts back.

    ```python
    model.fit(data, callbacks=[tf_embag.callbacks.SaveChanges("changes", every=100)])
    ```

    Args:
        folder, optimizer: As for `ChangeLog`.
        every: `"epoch"`, or a number of training steps, which are counted across epochs.

    Attributes:
        log: The `ChangeLog`, once the first file has been written.
    """

    def __init__(
        self, folder: str | os.PathLike[str], every: int | str = "epoch", optimizer: Any = False
    ) -> None:
        super().__init__()
        if every != "epoch" and (not hasattr(every, "__index__") or every is True or every < 1):  # type: ignore[operator]
            raise ValueError(f'every must be "epoch" or a positive number of steps; got {every!r}.')
        self.folder, self.every, self.optimizer = checked_folder(folder), every, optimizer
        self.log: ChangeLog | None = None
        self._steps = self._steps_saved = self._steps_before_epoch = 0

    def on_train_begin(self, logs: Any = None) -> None:
        # Keras has no hook after all callbacks, but it puts the model's History behind them.
        history = getattr(self.model, "history", None)
        self._history_is_behind, self._has_begun_epoch = history is not None, False
        if history is not None:
            _after_next(history, "on_epoch_begin", self._note_history)
            _after_next(history, "on_train_end", self.on_train_end)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._history_is_behind:
            raise ValueError(
                "SaveChanges writes its last file after the model's History callback, so that it "
                "has the weights that other callbacks restore. List a keras.callbacks.History last."
            )
        self._has_begun_epoch = True
        self._steps_before_epoch = self._steps

    # Overriding this also keeps Keras from calling the callback while the next steps run.
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # With steps_per_execution, `batch` advances by several steps.
        self._steps = self._steps_before_epoch + batch + 1
        every = self.every
        if not isinstance(every, str) and self._steps // every > self._steps_saved // every:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.every == "epoch":
            self._save()

    def on_train_end(self, logs: Any = None) -> None:
        if self._steps > self._steps_saved or (self.log is not None and self.log.lacks_edits()):
            self._save()

    def _note_history(self) -> None:
        self._history_is_behind = self._has_begun_epoch

    def _save(self) -> None:
        if not workers.writes_files(self.model):
            return
        if self.log is not None and self.log.model is not self.model:
            self.log.close()
            self.log = None
        if self.log is None:
            self.log = ChangeLog(self.model, self.folder, optimizer=self.optimizer)
        self.log.save()
        self._steps_saved = self._steps


def _after_next(callback: keras.callbacks.Callback, event: str, action: Callable[[], None]) -> None:
    own = getattr(callback, event)

    def once(*arguments: Any) -> None:
        vars(callback).pop(event, None)
        own(*arguments)
        action()

    setattr(callback, event, once)
