"""What train_mask_rcnn.py changes in mmdetection's Mask R-CNN, to make it small."""

classes = ("ellipse", "rectangle", "triangle")
width, strides, epochs = 32, [4, 8, 16], 6

model = {
    "backbone": {
        "depth": 18,
        "base_channels": 16,
        "num_stages": 3,
        "strides": (1, 2, 2),
        "dilations": (1, 1, 1),
        "out_indices": (0, 1, 2),
        "frozen_stages": -1,
        "norm_eval": False,
        "init_cfg": None,
    },
    "neck": {"in_channels": [16, 32, 64], "out_channels": width, "num_outs": 3},
    "rpn_head": {
        "in_channels": width,
        "feat_channels": width,
        "anchor_generator": {"scales": [4], "strides": strides},
    },
    "roi_head": {
        "bbox_roi_extractor": {"out_channels": width, "featmap_strides": strides},
        "bbox_head": {"in_channels": width, "fc_out_channels": 128, "num_classes": len(classes)},
        "mask_roi_extractor": {"out_channels": width, "featmap_strides": strides},
        "mask_head": {
            "num_convs": 2,
            "in_channels": width,
            "conv_out_channels": width,
            "num_classes": len(classes),
        },
    },
    "train_cfg": {
        "rpn_proposal": {"nms_pre": 200, "max_per_img": 100},
        "rcnn": {"sampler": {"num": 48}},
    },
    "test_cfg": {"rpn": {"nms_pre": 200, "max_per_img": 100}, "rcnn": {"max_per_img": 20}},
}

dataset = {
    "type": "CocoDataset",
    "metainfo": {"classes": classes},
    "data_prefix": {"img": ""},
    "pipeline": [
        {"type": "LoadImageFromFile"},
        {"type": "LoadAnnotations", "with_mask": True},
        {"type": "Resize", "scale": (128, 96), "keep_ratio": True},
        {"type": "PackDetInputs"},
    ],
}
train_dataloader = {
    "batch_size": 4,
    "sampler": {"type": "DefaultSampler", "shuffle": True},
    "dataset": {**dataset, "ann_file": "train.json"},
}
test_dataloader = {
    "batch_size": 1,
    "sampler": {"type": "DefaultSampler", "shuffle": False},
    "dataset": {**dataset, "ann_file": "test.json", "test_mode": True},
}
test_evaluator = {"type": "CocoMetric", "ann_file": "test.json", "metric": ["bbox", "segm"]}

train_cfg = {"type": "EpochBasedTrainLoop", "max_epochs": epochs}
test_cfg = {"type": "TestLoop"}
optim_wrapper = {"optimizer": {"type": "AdamW", "lr": 2e-3}}
param_scheduler = [
    {"type": "LinearLR", "start_factor": 0.05, "by_epoch": False, "end": 30},
    {"type": "CosineAnnealingLR", "T_max": epochs, "convert_to_iter_based": True},
]
default_hooks = {"checkpoint": {"interval": epochs}}
randomness = {"seed": 0}
