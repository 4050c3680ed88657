"""A `Feature`'s output shape, and whether it has a mask, from the form of its ids."""

from __future__ import annotations

import keras

from tf_embag.ids.inputs import Form
from tf_embag.tables.feature import Feature


def output_spec(feature: Feature, form: Form, dtype: str) -> keras.KerasTensor:
    shape = form.shape
    if not shape:
        raise ValueError(
            f"The ids for table '{feature.table.name}' need a known rank and at least one axis; "
            f"got the shape {shape}."
        )
    batch_shape = shape if form.has_one_id_each else shape[:-1]
    ragged = form.ragged and None in batch_shape[1:]
    if feature.is_sequence:
        batch_shape += (feature.max_length,)
    elif feature.combiner is None and not form.has_one_id_each:
        batch_shape += (None if form.varying_bags and not form.ragged else shape[-1],)
        ragged |= form.varying_bags and len(shape) > 1 and None in batch_shape[1:]
    return keras.KerasTensor((*batch_shape, feature.table.output_dim), dtype, ragged=ragged)


def check_one_row_each(name: str, feature: Feature, form: Form) -> None:
    """Refuses a feature whose output could not be part of a concatenated one."""
    if feature.combiner is not None and form.shape is not None and len(form.shape) == 2:
        return  # as most are, and a spec takes long to make
    shape = output_spec(feature, form, "float32").shape
    if len(shape) != 2:
        raise ValueError(
            f"With concatenate=True each feature must give one row for each example, but feature "
            f"'{name}' would give the shape {shape}. Give it a combiner and ids of shape [batch] "
            "or [batch, bag], or use concatenate=False."
        )


def has_mask(feature: Feature, form: Form) -> bool:
    """Whether the output is a dense sequence of rows, of which some may stand for no id."""
    if feature.combiner is not None or not form.shape:
        return False
    if feature.is_sequence:
        return not output_spec(feature, form, "float32").ragged
    return not form.varying_bags and len(form.shape) > 1
