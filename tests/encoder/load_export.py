"""Use an exported folder as the original's LLaVA does, without researchkit: FOLDER INPUTS OUT VERSION."""

import sys

sys.modules["researchkit"] = None

import torch  # noqa: E402
import transformers  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

folder, inputs, out, version = sys.argv[1:]
assert transformers.__version__.startswith(version), transformers.__version__
given = load_file(inputs)
picture = given.pop("picture").numpy()


def load(path, **options):
    return transformers.AutoModel.from_pretrained(path, trust_remote_code=True, **options)


config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
processor = transformers.CLIPImageProcessor.from_pretrained(folder)
tower = load(folder, attn_implementation="flash_attention_2")
output = tower(**given, output_hidden_states=True)
found = {
    "sizes": torch.tensor([config.hidden_size, tower.config.image_size, tower.config.patch_size]),
    "states": torch.stack(output.hidden_states),
    "pooled": output.pooler_output,
    "picture": tower(processor(picture, return_tensors="pt").pixel_values).pooler_output,
    "maps": torch.stack(tower(**given, output_attentions=True).attentions),
    "maps by config": torch.stack(load(folder, output_attentions=True)(**given).attentions),
    "half": load(folder, torch_dtype=torch.bfloat16)(**given).pooler_output.float(),
}

calls = []
tower.network.encoder["layers"][0].register_forward_pre_hook(lambda *_: calls.append(1))
tower.train().gradient_checkpointing_enable()
tower(**given).pooler_output.square().sum().backward()
found["gradients"] = torch.cat([parameter.grad.ravel() for parameter in tower.parameters()])
found["calls"] = torch.tensor(len(calls))

tower.save_pretrained(f"{out}-again")
found["saved again"] = load(f"{out}-again")(**given).pooler_output
save_file({name: value.detach() for name, value in found.items()}, out)
