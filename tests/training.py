"""Training steps whose gradient `reference` knows: the loss is `sum(output * upstream)`."""

import keras
import reference
import tensorflow as tf
from batches import rows_of

from tf_embag import optimizers

# Settings far from the defaults, so that a rule that ignores or swaps one is caught.
RULES = {
    "sgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.75, "weight_decay": 0.25}),
    "nesterov": ("SGD", {"momentum": 0.6, "nesterov": True}),
    "adagrad": ("Adagrad", {"initial_accumulator_value": 0.25, "epsilon": 0.3}),
    "rowwise": ("RowwiseAdagrad", {"initial_accumulator_value": 0.25, "epsilon": 0.3}),
    "adam": ("Adam", {"beta_1": 0.75, "beta_2": 0.875, "epsilon": 0.01}),
    "amsgrad": ("Adam", {"beta_1": 0.75, "beta_2": 0.5, "amsgrad": True}),
    "adamw": ("AdamW", {"beta_1": 0.5, "beta_2": 0.75}),
    "ftrl": ("Ftrl", {"initial_accumulator_value": 0.25}),
    "ftrl_regularized": (
        "Ftrl",
        {
            "initial_accumulator_value": 0.5,
            "learning_rate_power": -0.75,
            "l1_regularization_strength": 0.25,
            "l2_regularization_strength": 0.3,
            "l2_shrinkage_regularization_strength": 0.05,
            "beta": 0.7,
        },
    ),
}
KERAS_RULES = [rule for rule in RULES if rule != "rowwise"]
RATE = 0.125


def row_optimizer(rule, **arguments):
    name, settings = RULES[rule]
    return getattr(optimizers, name)(**{"learning_rate": RATE} | settings | arguments)


def keras_optimizer(rule, **arguments):
    name, settings = RULES[rule]
    return getattr(keras.optimizers, name)(**{"learning_rate": RATE} | settings | arguments)


def reference_optimizer(rule, table):
    name, settings = RULES[rule]
    return reference.RowOptimizer(name, table, RATE, **settings)


def in_graph(function):
    return tf.function(function, autograph=False, reduce_retracing=True)


def training_step(layer, optimizer, change=lambda gradient: gradient):
    """Gives `step(arguments, upstream)`, which hands `change(gradient)` to the optimizer."""
    table = layer.embeddings
    if not optimizer.built:
        optimizer.build([table])

    def step(arguments, upstream):
        with tf.GradientTape() as tape:
            output = rows_of(layer(**arguments, training=True))
            loss = optimizer.scale_loss(tf.reduce_sum(output * upstream))
        optimizer.apply([change(tape.gradient(loss, table))], [table])

    return step


def train(step, table, batches, combiner="mean"):
    for seed, batch in enumerate(batches):
        step(batch.arguments(), tf.constant(batch.upstream(table, combiner, seed)))


def reference_training(rule, table, batches, **options):
    expected = reference_optimizer(rule, table)
    for seed, batch in enumerate(batches):
        upstream = batch.upstream(table, options.get("combiner", "mean"), seed)
        expected.apply(batch.gradients(expected.table, upstream, **options)[0])
    return expected


def slots_of(optimizer):
    """The optimizer's state for each row, without its counters and its rate."""
    return [variable for variable in optimizer.variables if len(variable.shape)]
