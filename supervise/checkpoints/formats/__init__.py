"""One module per format. The first in the list that claims a folder or a file has it."""

from supervise.checkpoints.formats import (
    accelerate,
    deepspeed,
    distributed,
    lightning,
    megatron,
    own_layout,
    pretrained,
    safetensors,
    torch_save,
    trainer,
)

FORMATS = {
    format.name: format
    for format in (
        trainer.FORMAT,
        accelerate.FORMAT,
        lightning.FORMAT,
        megatron.FORMAT,
        deepspeed.FORMAT,
        distributed.FORMAT,
        pretrained.FORMAT,
        safetensors.FORMAT,
        torch_save.FORMAT,
        own_layout.MARKED,
        own_layout.FOLDER,
    )
}
