"""The settings of Ultralytics and YOLOv5, in detlab's terms. What has no equal here is refused or reported."""

from collections.abc import Mapping
from typing import Any

from detlab.utils.console import log
from detlab.utils.errors import DetlabError

RENAMED = {
    **{key: f"augment.{key}" for key in ("mosaic", "mixup", "degrees", "translate", "shear", "close_mosaic")},
    "fliplr": "augment.flip_horizontal",
    "flipud": "augment.flip_vertical",
    "hsv_h": "augment.hue",
    "hsv_s": "augment.saturation",
    "hsv_v": "augment.value",
    "lrf": "final_lr",
    "nbs": "nominal_batch",
    "warmup_epochs": "warmup",
    "cos_lr": "decay",
    "batch_size": "batch",
    "dfl": "loss.dfl",
    "obj": "loss.objectness",
    "fl_gamma": "loss.class_loss",
}
# Features that detlab lacks, each with the value that turns it off.
MISSING: dict[str, Any] = {
    **dict.fromkeys(("perspective", "bgr", "cutmix", "copy_paste", "multi_scale", "rect", "single_cls"), 0),
    **dict.fromkeys(("cls_pw", "label_smoothing", "anchors", "image_weights", "quad"), 0),
    **dict.fromkeys(("classes", "distill_model", "quantize"), None),
    "fraction": 1,
    "obj_pw": 1,
    "anchor_t": 4,
    "task": "detect",
}
# Keys of logging, validation, prediction, export and other tasks, which do not change a detector's training.
UNUSED = """
    mode save save_period save_dir cache project name exist_ok verbose deterministic resume profile channels_last cfg
    val split save_json save_hybrid conf iou iou_t max_det half int8 dnn nms end2end source vid_stride stream_buffer
    visualize agnostic_nms retina_masks embed show save_frames save_txt save_conf save_crop show_labels show_conf
    show_boxes boxes line_width format keras optimize dynamic simplify opset workspace tracker overlap_mask mask_ratio
    dropout auto_augment erasing crop_fraction copy_paste_mode pose kobj rle angle dlog dgrad dlam dis
""".split()  # noqa: SIM905
# A whole file goes on without these, and says so.
DIFFERENT = {
    "cls_remap": "detlab has no such setting. When it fine-tunes, it logs the outputs that it resets.",
}
ADVICE = {
    **dict.fromkeys(UNUSED, "detlab has no such setting of training. Leave it out."),
    **dict.fromkeys(MISSING, "detlab has no such setting, and trains without that feature. Leave it out."),
    **dict.fromkeys(("project", "name", "save_dir", "exist_ok"), "detlab takes the run's folder as --out."),
    **DIFFERENT,
    "lr0": "it is the learning rate of SGD or AdamW, and not that of Muon, detlab's default optimizer. "
    "Give `optimizer=sgd` or `optimizer=adamw` beside it, or set Muon's own learning rate with `lr`.",
    "box": "detlab has `loss.box` for an anchor-free head, and `loss.anchor_box` for YOLOv5's.",
    "cls": "detlab has `loss.cls` for an anchor-free head, and `loss.anchor_cls` for YOLOv5's.",
    "pretrained": "detlab starts from scratch, or from the file that `weights` names.",
    "augmentations": "detlab's setting is `augment.albumentations`.",
    "hyp": "give YOLOv5's hyp.yaml as --config, and the rest of its opt.yaml as options.",
}


def translate_keys(options: Mapping[Any, Any], base: Mapping[str, Any], source: str = "") -> dict[Any, Any]:
    """Rename the foreign keys that mean the same here, and refuse the others. `options` go on top of `base`."""
    translated, faults = {}, []
    for key, value in options.items():
        name, is_number = RENAMED.get(key, key), type(value) in (int, float)
        if key in ("close_mosaic", "warmup_epochs") and is_number:
            value = f"{value} epochs"
        elif key == "cos_lr" and value in (True, False):
            value = "cosine" if value else "linear"
        elif key == "fl_gamma":
            if not value:
                continue
            value = f"focal(gamma={value})"
        elif key == "scale" and is_number:  # a model's scale is a name
            name = "augment.scale"
        elif key == "freeze" and type(value) is int and 0 <= value <= 1000:
            value = [f"model.{index}" for index in range(value)]
        elif key == "freeze" and isinstance(value, list):
            value = [f"model.{layer}" if str(layer).partition(".")[0].isdecimal() else layer for layer in value]
        elif key == "lr0" and _optimizer({**base, **options}) != "muon":
            name = "lr"
        elif key in MISSING and value in (None, MISSING[key]):
            continue
        elif key in ADVICE:
            faults.append(f"{key} is {repr(value)[:80]}: {ADVICE[key]}")
        group, _, inner = str(name).partition(".")
        if name != key and (name in options or (isinstance(options.get(group), Mapping) and inner in options[group])):
            faults.append(f"{key} and {name} are the same setting. Give one of them.")
        translated[name] = value
    if faults:
        raise DetlabError("\n".join(f"{source}: {fault}" if source else fault for fault in faults))
    return translated


def is_foreign(content: Mapping[Any, Any]) -> bool:
    """Tell whether a file describes a run of Ultralytics (args.yaml) or of YOLOv5 (hyp.yaml)."""
    return "mode" in content or {"lr0", "obj"} <= content.keys()


def translate_file(content: Mapping[Any, Any], source: str) -> dict[Any, Any]:
    """Turn an args.yaml or a hyp.yaml into settings on top of the `reference` recipe, and log what is left out."""
    options = {key: value for key, value in content.items() if value not in (None, "")}
    left_out = {key: options.pop(key) for key in UNUSED if key in options}
    notes = [f"{key} is left out: {note}" for key, note in DIFFERENT.items() if options.pop(key, None)]
    if isinstance(options.get("augment"), bool):  # test-time augmentation
        left_out["augment"] = options.pop("augment")

    if "obj" in options:
        options = {"close_mosaic": 0} | options
        if options.get("cls_pw") == 1:  # a weight here, and a power in Ultralytics
            del options["cls_pw"]
        elif "cls_pw" in options:
            raise DetlabError(f"{source}: cls_pw is {repr(options['cls_pw'])[:80]}: {ADVICE['cls_pw']}")
        notes.append("Its box, cls and obj gains apply only to an anchor-based model, such as --model yolov5n.")
    prefix = "loss.anchor_" if "obj" in options else "loss."
    options = {prefix + key if key in ("box", "cls") else key: value for key, value in options.items()}

    if str(options.setdefault("optimizer", "sgd")).lower() == "auto":
        for key in ("lr0", "momentum", "weight_decay"):
            options.pop(key, None)
        options |= {"optimizer": "muon", "warmup_bias_lr": 0}
        notes.append(
            "With `optimizer: auto`, detlab takes Muon where Ultralytics takes AdamW or MuSGD, so lr0, momentum and "
            "weight_decay are left out. To use them, name the optimizer in the file. Or set `optimizer` and `lr`."
        )
    _translate_shared_keys(options)
    translated = translate_keys({"recipe": "reference"} | options, {}, source)

    if unused := [key for key, value in left_out.items() if value]:
        notes.append(f"These do not change what is learnt, and are left out: {', '.join(unused)}.")
    log.warning("\n  ".join([f"{source} is translated into settings on top of the `reference` recipe.", *notes]))
    return translated


def _translate_shared_keys(options: dict[Any, Any]) -> None:
    """Rewrite the values of the keys that detlab also has, but reads in another way."""
    if type(options.get("time")) in (int, float) and (hours := options.pop("time")):
        options |= {"time": f"{hours}h", "epochs": None}
    if options.get("batch") == -1:
        options["batch"] = "auto"
    if isinstance(options.get("device"), list):
        options["device"] = ",".join(map(str, options["device"]))
    if options.get("compile") in ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"):
        options["compile"] = True
    if str(options.get("model")).endswith(".pt") and options.get("pretrained", True) is True:
        options["weights"] = options.pop("model")
    if isinstance(pretrained := options.pop("pretrained", None), str):
        options["weights"] = pretrained

    # Both projects scale the weight decay by the images in an update, which detlab does only to SGD's `auto`.
    decay, batch, nominal = options.get("weight_decay"), options.get("batch"), options.get("nbs", 64)
    if (decay, nominal) == (0.0005, 64) and _optimizer(options) in ("sgd", "musgd"):
        options["weight_decay"] = "auto"
    elif isinstance(decay, float) and all(type(count) is int and 0 < count < 2**20 for count in (batch, nominal)):
        options["weight_decay"] *= options["batch"] * max(round(nominal / batch), 1) / nominal


def _optimizer(options: Mapping[str, Any]) -> str:
    of_recipe = {"reference": "sgd", "yolo26": "musgd"}.get(str(options.get("recipe")), "muon")
    return str(options.get("optimizer", of_recipe)).lower()
