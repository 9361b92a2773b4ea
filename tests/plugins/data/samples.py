"""Looking into data sets."""

import json

import attrs
from torch.utils.data import default_collate

from runner.data.source import DataInfo


def batch(*sets):
    """All samples of the data sets, one by one, as `(inputs, targets)`."""
    return default_collate([each[i] for each in sets if each for i in range(len(each))])


def everything(splits):
    return batch(splits.train, splits.val, splits.test)


def stored(info):
    """`info` as it comes back from a packed file."""
    return DataInfo(**json.loads(json.dumps(attrs.asdict(info))))
