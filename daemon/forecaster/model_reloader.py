"""Loads the model store's champion in the background, so that no batch waits for it."""

import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event
from typing import Final, Literal, NamedTuple

import structlog

from smogcast.domain.errors import BackendError, ModelNotFoundError, SmogcastError
from smogcast.forecasting.inference.predictor import Predictor
from smogcast.model_store.decisions import Decision
from smogcast.model_store.promotion import get_champion
from smogcast.model_store.serialization import deserialize_predictor
from smogcast.model_store.storage import ModelStoreUnavailableError
from smogcast.model_store.store import ModelStore
from smogcast.runtime.failures import clear_failure, report_failure

log = structlog.get_logger()
POLL_INTERVAL_SECONDS: Final = 0.5
RETRY_DELAY_SECONDS: Final = 30
WARM_UP_DELAY_SECONDS: Final = 4


class _LoadFailure(NamedTuple):
    reason: str
    monotonic_retry_time: float


class ModelReloader:
    """`model` is the champion or, if that fails to load, its newest predecessor that loads."""

    def __init__(self, store: ModelStore) -> None:
        self._store, self._component = store, f"champion.{store.pollutant}"
        self._load_failures: dict[str, _LoadFailure] = {}
        get_champion(store)  # Raises if no version was ever promoted.
        if (model := self._select_model(None, batch_size_count=1)) is None:
            raise ModelNotFoundError(
                f"No champion for {store.pollutant} can be loaded. Use `smogcast models add` with "
                "a model, or `starter` for PM2.5, and promote the version that it prints."
            )
        self.model = model

    def reload_model(self) -> bool:
        """Check the store once, and return whether `model` changed."""
        previous = self.model
        self.model = self._select_model(previous) or previous
        return self.model is not previous

    def finish_warm_up(self, stop: Event) -> None:
        """Run all batch sizes. The constructor runs only the smallest, to start sooner."""
        if not stop.wait(WARM_UP_DELAY_SECONDS):
            self.model.warm_up()

    def run_reload_loop(self, on_reload: Callable[[Predictor], None], stop: Event) -> None:
        """Poll the store until `stop` is set, and call `on_reload` with each new model."""
        logged_reason = None
        while not stop.wait(POLL_INTERVAL_SECONDS):
            try:
                if self.reload_model():
                    on_reload(self.model)
                    log.info("model swapped", model=self.model.name)
                logged_reason = None
            except SmogcastError as error:
                report_failure(self._component, f"Cannot check for a new champion: {error}")
                if str(error) != logged_reason:
                    log.error("champion check failed", model=self.model.name, reason=str(error))
                logged_reason = str(error)

    def _select_model(
        self, current: Predictor | None, batch_size_count: int | None = None
    ) -> Predictor | None:
        """Return the newest champion that is `current` or loads, and report any fallback."""
        state, model = self._store.read_state(), None
        for version in reversed(state.champions):
            is_current = current is not None and version == current.name
            if model := current if is_current else self._load_model(version, batch_size_count):
                break
        if model and model.name == state.champion:
            clear_failure(self._component)
        else:
            failure = self._load_failures.get(state.champion or "")
            reason = failure.reason if failure else "the decision log is empty"
            name = served.name if (served := model or current) else "no model"
            message = f"Serving {name} instead of the champion {state.champion}: {reason}"
            report_failure(self._component, message)
        return model

    def _load_model(self, version: str, batch_size_count: int | None) -> Predictor | None:
        """Return the warmed-up model, or None if it fails now or failed within the retry delay."""
        failure = self._load_failures.get(version)
        if failure and time.monotonic() < failure.monotonic_retry_time:
            return None
        try:
            model = deserialize_predictor(self._store.read_artifact(version))
            model.warm_up(batch_size_count)
        except ModelStoreUnavailableError:
            raise
        except BackendError as error:
            # The version is not at fault. The delay keeps each poll from starting a conversion.
            self._delay_retry(version, error)
            raise
        except Exception as error:  # A corrupt version can raise any exception type.
            self._delay_retry(version, error)
            if failure is None:
                log.error("model failed to load", model=version, reason=str(error))
            self._record_result("refuse", version, str(error))
            return None
        self._load_failures.pop(version, None)
        self._record_result("keep", version, "The version loaded successfully.")
        return model

    def _delay_retry(self, version: str, error: Exception) -> None:
        retry_time = time.monotonic() + RETRY_DELAY_SECONDS
        self._load_failures[version] = _LoadFailure(str(error), retry_time)

    def _record_result(self, action: Literal["refuse", "keep"], version: str, reason: str) -> None:
        """Append a decision, unless the log already has this result for `version`."""
        decision = Decision(action=action, version=version, reason=reason, trigger="worker")
        with suppress(ModelStoreUnavailableError):  # The worker may have read-only access.
            self._store.append_decision(
                lambda state: None if state.apply_decision(decision) == state else decision
            )
