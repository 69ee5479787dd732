"""Every option of the five originals, as their own option tables give it, against what `translate` makes of it.

A row is an option, a value that is not its default, the settings that must result (or NO_EFFECT), and the other
options that it needs. Everything runs as on two processes.
"""

import shlex
from pathlib import Path

import pytest
import yaml
from support import cli, column, succeed

from researchkit.cli import verbs
from researchkit.core.config import resolve_config
from researchkit.engine.recipe import find_recipe
from researchkit.engine.translate import translate

NO_EFFECT = None


def ignored(*names, value="1"):
    return [(name, value, NO_EFFECT) for name in names]


TWO_SETS = "--list_datasets a b"
ENCODER = [
    ("output", "/o", {"out": "/o"}),
    ("debug", "1", {"synthetic": "image"}),
    ("workers", "5", {"workers": 5}),
    ("image_size", "224,448", {"image_size": [224, 448]}),
    ("image_size_video", "112,224", {"video_size": 112}),
    ("num_frames", "16", {"num_frames": 16}),
    ("list_datasets", "a b c", {"batch_size": 192}),
    ("list_batch_sizes", "16 8", {"batch_size": 48, "micro_batch_size": 24}, TWO_SETS),
    ("list_sample_rates", "0.5", {"sample_rate": 0.5}),
    ("list_margins", "0.2", {"margin": 0.2}),
    ("list_filters", "0", {"filter": 0}),
    ("list_lr_pfc_weights", "2", {"head_lr_scale": 2}),
    ("list_loss_weights", "1 3", {"datasets.loss_weight": [1, 3], "datasets.batch_size": [64, 64]}, TWO_SETS),
    ("list_init_partial_fc_paths", "/c_%03d.pt NULL", {"datasets.centres": ["/c_%03d.pt", None]}, TWO_SETS),
    ("model_name", "ov_encoder_large", {"hidden_size": 1024, "image_size": [224], "batch_size": 64, "lr": 1e-3}),
    ("init_backbone", "backbone.pt", {"init_from": "/o-start"}, "--output /o"),
    ("finetune_backbone", "0", {"freeze_backbone": True}),
    ("opt", "adamw", {"optimizer": "adamw"}),
    ("lr", "5e-5", {"lr": 5e-5}),
    ("weight_decay", "0.1", {"weight_decay": 0.1, "head_weight_decay": 0.05}),
    ("weight_decay_pfc", "0.1", {"weight_decay": 0.05, "head_weight_decay": 0.1}),
    ("warmup_ratio", "0.01", {"warmup_ratio": 0.01}),
    ("backward_passes_per_step", "4", {"batch_size": 256, "micro_batch_size": 32, "save_every": 500}),
    ("num_sampled_data", "13000000000", {"samples": 13 * 10**9}),
    ("frequent", "7", {"log_every": 7}),
    ("ckpt_interval", "70", {"save_every": 70}),
    ("target_num", "4096", {"tokens": 4096}),
    ("residual_ratio", "0.5", {"codec_ratio": 0.5, "frames_ratio": 0.4}),
    ("frame_sampling_ratio", "0.5", {"codec_ratio": 0.4, "frames_ratio": 0.5}),
    ("dali_is_training", "0", {"flip": False, "crop_area": 1}),
    ("input_gray", "1", {"grey": True}),
    ("gradient_checkpoint", "1", {"grad_checkpointing": True}),
    ("must_num", "128", {"leading_patches": 128}),
    ("enable_multi_frame", "0", {"frame_counts": []}, "--multi_frame_list 4 8"),
    ("multi_frame_list", "4 8", {"frame_counts": [4, 8]}),
    *ignored(
        "embedding_size", "num_tokens_per_frame", "local_rank", "dataloader-type", "random_diff", "model_weight"
    ),
    *ignored(
        "mask",
        "repeat_pfc",
        "save_pfc",
        "visualize",
        "vis_samples",
        "vis_interval",
        "total_indices",
        "base_num_frames",
    ),
]

DIT, CACHED, FEAT = "--model DiT_xl --num_max_sample 4", "--use_cached_tokens", "--query_sim feat"
GROUPDIFF = [
    ("epochs", "800", {"epochs": 800}),
    ("batch_size", "256", {"batch_size": 512, "lr": 2e-4}),
    ("seed", "3", {"seed": 3}),
    (
        "model",
        "SiT_xl",
        {"arch": "sit", "width": 1152, "depth": 28, "patch_size": 1, "group_size": 1, "guided_channels": 3},
    ),
    ("patch_size", "2", {"patch_size": 2}),
    ("qk_norm", "", {"qk_norm": True}, DIT),
    ("force_one_d_seq", "128", {"sequence": True}, DIT),
    ("legacy_mode", "", {"guided_channels": 3}, DIT),
    ("num_max_sample", "8", {"group_size": 8}, "--model DiT_base"),
    ("group_ratio", "0.2", {"group_ratio": 0.2}, DIT),
    ("timesteps_offset", "0.1", {"time_offset": 0.1}, DIT),
    ("cond_group_size", "2", {"cond_group_size": 2}, DIT),
    ("uncond_group_size", "2", {"uncond_group_size": 2}, DIT),
    ("img_size", "512", {"image_size": 512}),
    ("tokenizer", "me/vae", {"tokenizer": "me/vae"}),
    ("output_dir", "/o", {"out": "/o/GroupDiff/run"}),
    ("print_freq", "5", {"log_every": 5}),
    ("keep_n_ckpts", "5", {"keep_last": 5}),
    ("resume_from", "a.pth", {"init_from": "/o/GroupDiff/run-start"}, "--output_dir /o"),
    ("load_from", "a.pth", {"init_from": "/o/GroupDiff/run-start"}, "--output_dir /o"),
    ("lr", "3e-4", {"lr": 3e-4}),
    ("blr", "1e-3", {"lr": 5e-4}),
    ("min_lr", "1e-5", {"min_lr": 1e-5}, "--lr_sched cosine"),
    ("lr_sched", "cosine", {"schedule": "cosine", "min_lr": 1e-6}),
    ("warmup_rate", "0.25", {"warmup_ratio": 0.2}, "--epochs 10"),
    ("ema_rate", "0.99", {"ema_decay": 0.99}),
    ("weight_decay", "0.1", {"weight_decay": 0.1}),
    ("beta1", "0.8", {"betas": [0.8, 0.95]}),
    ("beta2", "0.8", {"betas": [0.9, 0.8]}),
    ("grad_clip", "0", {"clip_norm": 0}),
    ("grad_checkpointing", "", {"grad_checkpointing": True}),
    (
        "use_aligned_schedule",
        "",
        {"lr": 2e-4, "clip_norm": 0, "weight_decay": 0, "warmup_ratio": None},
        "--warmup_rate 0.5",
    ),
    ("noise_schedule", "squaredcos_cap_v2", {"noise_schedule": "cosine"}, DIT),
    ("num_sampling_steps", "10,15,20", {"sampling_steps": "10,15,20"}, DIT),
    ("data_path", "/d", {"data": ["/d"]}),
    ("features_root", "/f", {"data": ["/f/metadata.json"]}, CACHED),
    ("metadata_path", "/f/m.json", {"data": ["/f/m.json"]}, CACHED),
    ("use_cached_tokens", "", {"data": ["/f/metadata.json"]}, "--features_root /f"),
    ("latent_feature_name", "vae-512", {"latent_name": "vae-512"}, CACHED),
    ("latent_root", "/elsewhere", NO_EFFECT, CACHED),
    ("query_sim", "feat", {"groups_by": "features", "features": "dinov2-l"}, DIT),
    ("faiss_index_path", "/i.faiss", {"faiss_index": "/i.faiss"}, FEAT),
    ("faiss_feature_name", "clip-b", {"features": "clip-b"}, FEAT),
    ("num_workers", "3", {"workers": 3}),
    ("pin_mem", "", {"pin_memory": True}, "--no_pin_mem"),
    ("no_pin_mem", "", {"pin_memory": False}),
    ("project", "p", {"wandb_project": "p", "out": "/o/p/run"}, "--output_dir /o"),
    ("entity", "e", {"wandb_entity": "e"}),
    ("exp_name", "x", {"out": "/o/GroupDiff/x"}, "--output_dir /o"),
    ("enable_wandb", "", {"wandb": True}),
    ("cfg", "1.65", {"guidance": 1.65}),
    ("guidance_low", "0.1", {"guidance_low": 0.1}, DIT),
    ("guidance_high", "0.9", {"guidance_high": 0.9}, DIT),
    ("fid_stats_path", "/s.npz", {"fid_stats": "/s.npz"}),
    *ignored(
        "start_epoch", "num_classes", "token_channels", "tokenizer_patch_size", "last_elapsed_time", "save_freq"
    ),
    *ignored(
        "milestone_interval", "load_tokenizer_from", "cluster_num_workers", "num_images", "eval_bsz", "min_lr"
    ),
    *ignored("auto_resume", "load_latent", "load_image", "no_load_image", "legacy_mode", value=""),
]

SGD, ONE_CYCLE, RESTARTS = (
    "optimizer_type SGD",
    "scheduler_type OneCycleLR",
    "scheduler_type CosineAnnealingWarmRestarts",
)
GRASP = [
    ("train_tar", "/s/*.tar", {"data": ["/s/*.tar"]}),
    ("val_percent", "5", {"val_share": 0.05}),
    ("input_size", "320", {"image_size": 320}),
    ("word_len", "20", {"max_tokens": 20}),
    ("width_factor", "150", {"width_factor": 150}),
    ("use_depth", "True", {"use_depth": True}),
    ("use_grasp_masks", "False", {"outputs": "mask"}),
    ("batch_size", "48", {"batch_size": 48, "lr": 1e-4}),
    ("batch_size_val", "8", {"val_batch_size": 8}),
    ("workers", "7", {"workers": 4}),
    ("optimizer_type", "AdamW", {"optimizer": "adamw"}),
    ("base_lr", "3e-4", {"lr": 3e-4}),
    ("lr_multi", "0.5", {"backbone_lr_scale": 0.5}),
    ("weight_decay", "0.1", {"weight_decay": 0.1}),
    ("max_norm", "2", {"clip_norm": 2}),
    ("betas", "(0.8,0.9)", {"betas": [0.8, 0.9]}),
    ("eps", "1e-6", {"eps": 1e-6}),
    ("momentum", "0.5", {"optimizer": "sgd", "momentum": 0.5}, SGD),
    ("nesterov", "False", {"nesterov": False}, SGD),
    ("scheduler_type", "StepLR", {"schedule": "step", "decay_every_epochs": 30}),
    ("milestones", "[10,20]", {"schedule": "multistep", "decay_epochs": [10, 20]}),
    ("milestones", "[]", {"schedule": "constant"}),
    ("lr_decay", "0.5", {"decay_factor": 0.5}),
    ("step_size", "5", {"decay_every_epochs": 5}, "scheduler_type StepLR"),
    ("min_lr", "1e-6", {"schedule": "cosine", "min_lr": 1e-6}, "scheduler_type CosineAnnealingLR"),
    ("T_0", "4", {"schedule": "restarts", "decay_every_epochs": 4, "restart_growth": 2}, RESTARTS),
    ("T_mult", "1", {"decay_every_epochs": 10, "restart_growth": 1}, RESTARTS),
    ("steps_per_epoch", "100", {"schedule": "onecycle", "schedule_steps": 5000}, ONE_CYCLE),
    ("pct_start", "0.1", {"peak_at": 0.1}, ONE_CYCLE),
    ("anneal_strategy", "linear", {"onecycle_shape": "linear"}, ONE_CYCLE),
    ("warmup_steps", "50", {"warmup_steps": 50, "warmup_lr": 1e-6}),
    ("warmup_lr", "1e-5", {"warmup_lr": 1e-5}, "warmup_steps 50"),
    ("epochs", "5", {"epochs": 5}),
    ("manual_seed", "9", {"seed": 9}),
    ("print_freq", "5", {"log_every": 5}),
    ("output_folder", "/o", {"out": "/o/grasp"}),
    ("exp_name", "x", {"out": "/o/x"}, "output_folder /o"),
    ("resume", "last_model.pth", {"init_from": "/o/grasp-start"}, "output_folder /o"),
    ("world_size", "2", {"batch_size": 48, "workers": 2}),
    ("root_path", "/ocid", {"data": ["/ocid"]}, "val_percent 10"),
    ("version", "unique", {"ocid_version": "unique"}),
    ("clip_pretrain", "RN101.pt", {"init_from": "/o/grasp-start"}, "output_folder /o"),
    ("clip_pretrain", "RN50.pt", {"init_from": None, "pretrained": True}, "output_folder /o"),
    ("use_pretrained_clip", "False", {"init_from": None, "pretrained": False}, "clip_pretrain RN50.pt"),
    ("use_contrastive", "False", {"decoder_layers": 0}),
    ("word_dim", "512", {"sentence_width": 512}),
    ("vis_dim", "256", {"width": 256}, "fpn_out [256,256,1024]"),
    ("fpn_out", "[128,512,640]", {"fine_width": 128, "width": 512, "coarse_width": 640}),
    ("num_layers", "2", {"decoder_layers": 2}),
    ("num_head", "4", {"heads": 4}),
    ("dim_ffn", "64", {"mlp_width": 64}),
    ("dropout", "0", {"dropout": 0}),
    *ignored(
        "sampleshuffle",
        "workers_val",
        "warmup_method",
        "start_epoch",
        "sync_bn",
        "dist_backend",
        "dist_url",
        "rank",
    ),
    *ignored("fpn_in", "intermediate", "momentum", "T_0", "--debug_dataset_samples", "--debug_log_interval"),
    *ignored("--debug_dataset", "--debug_save_sample_json", "--debug_batch", "--debug_model", value=""),
]

VIEWS = [
    ("run-name", "x", {"out": "/o/x"}, "--out-dir /o"),
    ("out-dir", "/o", {"out": "/o/rayder"}),
    ("data-path", "/a /b", {"data": ["/a", "/b"]}),
    ("val-data-path", "/v", {"val_data": ["/v"]}),
    ("size", "256", {"image_size": [256]}),
    ("num-frames", "8", {"num_frames": 8}),
    ("fps", "2", {"fps": 2}),
    *(("frame-index-jitter", word, {"jitter": "local"}) for word in ("true", "1", "yes")),
    *(("frame-index-jitter", word, {"jitter": "none"}) for word in ("false", "0", "no")),
    ("batch-size", "8", {"batch_size": 16, "val_batch_size": 8, "lr": 1e-4}),
    ("val-batch-size", "1", {"val_batch_size": 2}),
    ("num-workers", "2", {"workers": 2}),
    ("model", "XS", {"width": 384, "depth": 12}),
    ("dynamic-state-dropout", "0.2", {"state_dropout": 0.2}),
    ("target-mode", "heldout", {"target_mode": "heldout"}),
    ("num-input-views", "2", {"num_input_views": 2}, "--target-mode heldout"),
    ("drop-state", "", {"drop_state": True}),
    ("max-steps", "5000", {"steps": 5000, "endless": False, "schedule": "linear", "min_lr": 0}),
    ("val-freq", "0", {"eval_every": 0}),
    ("max-val-steps", "0", {"max_val_batches": 0}),
    ("checkpoint-freq", "50", {"save_every": 50, "keep_every": 50}),
    ("lr", "3e-4", {"lr": 3e-4}),
    ("beta1", "0.8", {"betas": [0.8, 0.95]}),
    ("beta2", "0.8", {"betas": [0.9, 0.8]}),
    ("weight-decay", "0", {"weight_decay": 0}),
    ("warmup-steps", "10", {"warmup_steps": 10, "warmup_lr": 1e-8}),
    ("scheduler", "cosine", {"schedule": "cosine", "min_lr": 1e-8}, "--max-steps 5000"),
    ("clip-grad-norm", "2", {"clip_norm": 2}),
    ("compile", "", {"compile": True}),
    ("autotune", "", {"compile_mode": "max-autotune"}, "--compile"),
    ("seed", "1", {"seed": 1}),
    ("load-checkpoint", "latest.pt", {"init_from": "/o/rayder-start"}, "--out-dir /o"),
    ("wandb", "", {"wandb": True, "wandb_project": "rayder"}),
    ("wandb-project", "p", {"wandb_project": "p"}),
    *ignored("shuffle", "num-input-views", "scheduler"),
    *ignored("find-unused-parameters", "ckpt-load-optim", "no-ckpt-load-scheduler", "autotune", value=""),
]

M, CYCLE = "model.params.", "lr_cycle_restart.restart_at_step=100"
BAND, TEXT = f"{M}schedule_config.", f"{M}text_config."
DIFFUSION = f"{BAND}noise_type=diffusion"
MOTION = [
    ("exp_name", "x", {"out": "/o/x"}, "save_dir=/o"),
    ("save_dir", "${dirs.outputs}/df", {"out": "/o/df/motion"}, "dirs.outputs=/o"),
    ("seed", "1", {"seed": 1}),
    ("train", "false", NO_EFFECT),
    ("debug", "true", {"limit": 100, "wandb": False}, "logger.wandb.wandb_key=k"),
    ("resume_ckpt", "last.ckpt", {"init_from": "/o/motion-start"}, "save_dir=/o"),
    ("representation", "mei138", {"representation": "mei138", "kinematic_loss": "none"}),
    ("logger.wandb.wandb_key", "k", {"wandb": True}),
    ("logger.wandb.project", "p", {"wandb_project": "p", "wandb": False}),
    ("logger.wandb.entity", "e", {"wandb_entity": "e"}),
    ("trainer.max_steps", "60000", {"steps": 60_000}),
    ("trainer.precision", "32", {"precision": "fp32"}),
    ("trainer.accelerator", "cpu", {"device": "cpu"}),
    ("trainer.log_every_n_steps", "5", {"log_every": 5}),
    ("validation.validation_steps", "50", {"eval_every": 50}),
    ("validation.save_every_n_steps", "50", {"save_every": 50}),
    ("validation.save_top_k", "7", {"keep_last": 7}),
    ("test_setting.render", "false", {"preview_clips": 0}),
    ("data.target", "datasets.babel.BabelDataset", {"captions": "segments"}),
    ("data.train_meta_paths", '"[{path: /h/train.txt, name: H}]"', {"data": ["/h"]}),
    ("data.val_meta_paths", '"[{path: /v/val.txt, name: V}]"', {"val_data": ["/v"]}),
    ("data.train_bs", "16", {"batch_size": 32, "lr": 2e-4}),
    ("data.val_bs", "16", {"val_batch_size": 32}),
    ("data.num_workers", "1", {"workers": 1}),
    ("data.feature_path", "f", {"feature_folder": "f"}),
    ("data.text_path", "t", {"text_folder": "t"}),
    ("data.min_length", "60", {"min_length": 60}),
    ("data.max_length", "300", {"window_length": 300}),
    ("data.window_length", "100", {"window_length": 100}, "data.max_length=300"),
    ("data.feature_fps", "30", {"fps": 30}),
    ("model.target", "models.PathModel", {"follow_path": True, "guidance": 3, "kinematic_loss": "hml263_path260"}),
    ("model.ema_decay", "0.9", {"ema_decay": 0.9}),
    (f"{M}hidden_dim", "256", {"width": 256}),
    (f"{M}ffn_dim", "256", {"mlp_width": 256}),
    (f"{M}freq_dim", "64", {"time_width": 64}),
    (f"{M}num_heads", "4", {"heads": 4}),
    (f"{M}num_layers", "4", {"depth": 4}),
    (f"{M}root_dim", "3", {"follow_path": True}, "model.target=models.PathModel"),
    (f"{M}attn_type", "causal", {"attention": "causal"}),
    (f"{M}prediction_type", "x0", {"prediction": "x0"}),
    (f"{M}time_embedding_scale", "1000", {"time_scale": 1000}),
    (f"{M}rope_channel_split", "[2,1,1]", {"rope_split": [2, 1, 1]}),
    (f"{M}spatial_shape", "(2,3)", {"spatial_shape": [2, 3]}, "representation=mei138"),
    (f"{M}loss_W", "/W.npy", {"loss_matrix": "/W.npy", "kinematic_loss": "none"}),
    (f"{M}loss_W", "null", {"loss_matrix": None, "kinematic_loss": "none"}),
    (f"{M}loss_w_coefficient", "2", {"kinematic_weight": 2}),
    ("fk_matrix.recipe", "hml263_trace", {"kinematic_loss": "hml263_trace"}, f"{M}loss_W=/not/yet/made.npy"),
    ("fk_matrix.recipe", "seed138_mesh", NO_EFFECT, "representation=mei138"),
    (f"{BAND}noise_type", "exponential", {"noise_type": "exponential"}),
    (f"{BAND}chunk_size", "10", {"band": 10}),
    (f"{BAND}steps", "60", {"sampling_steps": 60}),
    (f"{BAND}random_epsilon", "0", {"level_jitter": 0}),
    (f"{BAND}train_n_windows", "2", {"windows": 2}),
    (f"{BAND}content_len", "60", {"context": 60}),
    (f"{BAND}t_max_tail", "false", {"band_tail": False}),
    (f"{BAND}extra_len", "5", {"extra_frames": 5}),
    (f"{BAND}exp_max", "3", {"noise_rate": 3}, f"{BAND}noise_type=exponential_rev"),
    (f"{BAND}T", "500", {"beta_range": [0.05, 10]}, DIFFUSION),
    (f"{BAND}beta_start", "1e-3", {"beta_range": [1, 20]}, DIFFUSION),
    (f"{BAND}beta_end", "0.01", {"beta_range": [0.1, 10]}, DIFFUSION),
    (f"{TEXT}t5_size", "base", {"text_encoder": "google/umt5-base"}),
    (f"{TEXT}drop_out", "0.2", {"text_dropout": 0.2}),
    (f"{TEXT}cross_rope", "true", {"cross_rope": True}),
    (f"{M}cfg_config.text_scale", "2", {"guidance": 2}),
    ("optimizer.target", "torch.optim.Adam", {"optimizer": "adam"}),
    ("optimizer.params.lr", "1e-4", {"lr": 1e-4}),
    ("optimizer.betas", "[0.8,0.9]", {"betas": [0.8, 0.9]}),
    ("optimizer.params.eps", "1e-6", {"eps": 1e-6}),
    ("optimizer.params.weight_decay", "0.1", {"weight_decay": 0.1}),
    ("lr_scheduler.params.T_max", "500", {"schedule": "cosine", "schedule_steps": 500}),
    ("lr_scheduler.params.eta_min", "0", {"min_lr": 0}),
    ("lr_cycle_restart.restart_at_step", "100", {"cycle_start": 100}),
    (
        "lr_cycle_restart.restart_at_step",
        "100",
        {"steps": 50, "cycle_start": None},
        "resume_ckpt=a trainer.max_steps=150",
    ),
    ("lr_cycle_restart.cycle_steps", "50", {"cycle_steps": 50}, CYCLE),
    ("lr_cycle_restart.base_lr", "1e-5", {"cycle_lr": 1e-5}, CYCLE),
    ("lr_cycle_restart.eta_min", "1e-7", {"min_lr": 1e-7}, CYCLE),
    *ignored("dirs.deps", "dirs.raw_data", "dirs.outputs", "dirs.checkpoints", "test_ckpt", "val_repeat"),
    *ignored("trainer.devices", "trainer.num_nodes", "validation.test_steps", "resume_complete_pending_ema"),
    *ignored("test_setting.HumanML3D.compare_folders", "test_setting.BABEL.compare_names"),
    *ignored("metrics.t2m.evaluate_text", "metrics.t2m.diversity_times", "metrics.t2m.fid_target"),
    *ignored("data.val_target", "data.test_target", "data.collate_fn", "data.test_meta_paths", "data.test_bs"),
    *ignored("data.token_path", "data.token_fps", "data.stream_mode", "data.random_length"),
    *ignored(f"{M}input_dim", f"{M}mean_path", f"{M}std_path", f"{M}root_mean_path", f"{M}root_std_path"),
    *ignored(f"{M}input_keys", f"{M}input_keys.feature", f"{M}loss_W_require_trace_normalized"),
    *ignored(f"{BAND}sigma_type", f"{BAND}sigma_scale", f"{BAND}exp_max", f"{M}cfg_config.null_scale"),
    *ignored(f"{TEXT}len", f"{TEXT}dim", f"{TEXT}cache_encoded", f"{TEXT}checkpoint_path", f"{TEXT}tokenizer_path"),
]

ROWS = {"encoder": ENCODER, "groupdiff": GROUPDIFF, "grasp": GRASP, "views": VIEWS, "motion": MOTION}

DEFAULTS = {
    "encoder": {
        "batch_size": 64,
        "lr": 1e-3,
        "samples": 60_000_000,
        "image_size": [224],
        "tokens": 2048,
        "margin": 0.3,
    }
    | {
        "sample_rate": 0.1,
        "filter": 0.75,
        "warmup_ratio": 0.1,
        "clip_norm": 5,
        "log_every": 10,
        "save_every": 2000,
    },
    "groupdiff": {"arch": "mar", "batch_size": 128, "lr": 5e-5, "epochs": 400, "patch_size": 1, "image_size": 256}
    | {"schedule": "constant", "ema_decay": 0.9999, "clip_norm": 3, "sampling_steps": "100", "groups_by": "class"},
    "grasp": {
        "batch_size": 24,
        "lr": 1e-4,
        "epochs": 50,
        "optimizer": "adam",
        "decay_epochs": [35],
        "image_size": 416,
    }
    | {"weight_decay": 0, "backbone_lr_scale": 0.1, "max_tokens": 17, "val_share": 0.1, "decoder_layers": 3},
    "views": {"batch_size": 8, "lr": 1e-4, "endless": True, "schedule": "constant", "width": 768, "seed": 42}
    | {"jitter": "random", "num_frames": 6, "warmup_steps": 1000, "eval_every": 2000, "state_dropout": 0.5},
    "motion": {"batch_size": 256, "val_batch_size": 64, "lr": 2e-4, "steps": 100_000, "seed": 1234, "min_lr": 1e-6}
    | {
        "kinematic_loss": "hml263_pos64norm_rest1",
        "guidance": 4,
        "band": 30,
        "window_length": 200,
        "keep_last": 100,
    },
}


def words(recipe, option, value, others=""):
    """An option as its original takes it."""
    if recipe == "motion":
        return shlex.split(f"--override {others} {option}={value}")
    if recipe == "grasp":
        return shlex.split(f"{option} {value}" if option.startswith("--") else f"--opts {others} {option} {value}")
    return shlex.split(f"{others} --{option} {value}")


def outcome(recipe, arguments):
    """The whole config, with each key of its data sets as a list, and the options without effect."""
    kind = find_recipe(recipe)
    found = translate(kind.original, kind.config_class, kind.presets, arguments, processes=2)
    config = resolve_config(kind.config_class, kind.presets, None, found.settings).to_dict()
    sets = config.get("datasets") or [{}]
    return config | {f"datasets.{key}": [one[key] for one in sets] for key in sets[0]}, found.no_effect


@pytest.mark.parametrize("recipe", ROWS)
def test_each_option_has_its_effect_or_is_reported(recipe):
    kind, wrong = find_recipe(recipe), []
    for option, value, expected, *others in ROWS[recipe]:
        config, no_effect = outcome(kind, words(recipe, option, value, *others))
        if expected is NO_EFFECT:
            right = len(no_effect.get(option.removeprefix("--"), "")) > 10
        else:
            right = option not in no_effect and all(config[name] == expected[name] for name in expected)
        if not right:
            wrong.append((option, {name: config[name] for name in expected or ()}, no_effect))
    assert wrong == []


@pytest.mark.parametrize("recipe", ROWS)
def test_no_options_give_the_originals_defaults(recipe):
    config, no_effect = outcome(recipe, [])
    assert {name: config[name] for name in DEFAULTS[recipe]} == DEFAULTS[recipe] and no_effect == {}


@pytest.mark.parametrize("recipe", ROWS)
def test_the_printed_command_and_the_printed_file_are_the_same_run(recipe, tmp_path, monkeypatch):
    (folder := tmp_path / "it's $HOME; é #1").mkdir()
    monkeypatch.chdir(folder)
    clashing = {
        "encoder": {"debug"},
        "motion": {"model.target", f"{M}root_dim", f"{M}spatial_shape", "representation"},
    }
    rows = [row for row in ROWS[recipe] if row[2] and len(row) == 3 and row[0] not in clashing.get(recipe, ())]
    arguments = [
        word
        for option, value, _ in rows
        if option != "list_datasets"
        for word in words(recipe, option, value.lstrip("/"))
    ]
    arguments += {"motion": ["--override", "data.min_length=5"]}.get(recipe, [])
    printed = succeed(cli(recipe, "translate", "--processes", 2, "--reference", "--", *arguments)).out
    (file := tmp_path / "new.yaml").write_text(printed)
    command, kind = shlex.split(printed.splitlines()[1].removeprefix("#")), find_recipe(recipe)
    assert command[:7] == ["torchrun", "--nproc-per-node", "2", "-m", "researchkit", recipe, "train"]
    by_flags = resolve_config(kind.config_class, kind.presets, *verbs._settings(kind, "train", "", command[7:]))
    by_flags.check()
    by_file = resolve_config(kind.config_class, kind.presets, file, {})
    unused = {name: getattr(by_file, name) for name in by_file.unused()}
    assert by_flags.updated(unused) == by_file and by_flags.out.is_relative_to(folder)


@pytest.mark.parametrize("recipe", ROWS)
def test_the_printed_import_gets_as_far_as_reading_the_checkpoint(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("-old one.pt").write_text("no weights")
    option = next(row[0] for row in ROWS[recipe] if "init_from" in (row[2] or ()))
    found = cli(recipe, "translate", "--json", "--", *words(recipe, option, "'-old one.pt'")).json()
    done = cli(*shlex.split(found["commands"][0])[1:])
    assert done.status == 2 and done.err.startswith("error: ") and "-old one.pt" in done.err


def test_several_data_sets_go_through_the_file(tmp_path):
    printed = succeed(
        cli("encoder", "translate", "--", "--list_datasets", "a/b", "c", "--list_batch_sizes", 6, 2)
    ).out
    assert "train --config encoder.yaml" in printed and "list_datasets: there is no registry" in printed
    (file := tmp_path / "encoder.yaml").write_text(printed)
    kind = find_recipe("encoder")
    config = resolve_config(kind.config_class, kind.presets, file, {})
    assert [(one.name, one.batch_size) for one in config.datasets] == [("a_b", 6), ("c", 2)]


CROG_FILE = """
DATA: {train_tar: "shards/*.tar"}
TRAIN:
  batch_size: 16  # over all GPUs
  base_lr: 1e-5
  milestones: [3, 4]
  resume:
  clip_pretrain: pretrain/RN50.pt
  word_len: 20
  sync_bn: True
Distributed: {dist_url: "env://", world_size: 1}
"""


def test_a_sectioned_file_with_overrides_and_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config").mkdir()
    Path("config/crog.yaml").write_text(CROG_FILE)
    Path("pretrain").mkdir()
    Path("pretrain/RN50.pt").touch()
    old = ("--config", "config/crog.yaml", "--opts", "TRAIN.batch_size", 32)
    found = cli("grasp", "translate", "--processes", 4, "--json", "--", *old).json()
    expected = {"batch_size": 32, "lr": 1e-5, "decay_epochs": [3, 4], "data": [f"{Path.cwd()}/shards/*.tar"]}
    assert expected.items() <= found["config"].items() and list(found["no_effect"]) == ["sync_bn", "dist_url"]
    start = shlex.quote(found["config"]["init_from"])
    assert found["commands"][0].startswith(f"researchkit grasp import pretrain/RN50.pt --out {start}")
    assert "--max-tokens 20" in found["commands"][0] and f"--init-from {start}" in found["commands"][1]
    assert "sync_bn: BatchNorm" in succeed(cli("grasp", "translate", "--", *old)).err


MOTION_FILE = """
save_dir: ${dirs.outputs}
logger: {wandb: {wandb_key: 0123456789secret, project: p}}
trainer: {devices: [0, 1], num_nodes: 2, max_steps: 2, accelerator: cpu, log_every_n_steps: 1}
metrics: {t2m: {evaluate_text: true, sizes: {hidden: 1024}}}
lr_cycle_restart:
data:
  train_meta_paths:
    - path: ${dirs.raw_data}/train.txt
      name: mine
  val_meta_paths: ${data.train_meta_paths}
  train_bs: 1
  num_workers: 0
  min_length: 4
  max_length: 6
model:
  params: {hidden_dim: 16, ffn_dim: 16, num_heads: 2, num_layers: 1, schedule_config: {chunk_size: 2}}
optimizer: {target: AdamW, params: {lr: 1e-3}}
lr_scheduler: {target: torch.optim.lr_scheduler.CosineAnnealingLR, params: {T_max: "${trainer.max_steps}"}}
"""


def test_a_nested_file_with_references_trains_and_keeps_its_key_to_itself(tmp_path):
    data = find_recipe("motion").example(tmp_path / "data").data
    (old := tmp_path / "df.yaml").write_text(MOTION_FILE)
    arguments = ("motion", "translate", "--", "--config", old, "--override", f"dirs.outputs={tmp_path}")
    unset = cli(*arguments)
    assert unset.status == 2 and f"data.train_meta_paths in {old} refers to ${{dirs.raw_data}}" in unset.err
    done = succeed(cli(*arguments, f"dirs.raw_data={data}", "metrics.t2m=null", "test_setting.render=false"))
    assert "secret" not in done.out + done.err and "t2m" not in done.out and yaml.safe_load(done.out)["wandb"]
    (new := tmp_path / "new.yaml").write_text(done.out)
    succeed(cli("motion", "train", "--config", new, "--no-wandb", "--text-encoder", "words"))
    assert column(tmp_path / "motion", "samples_seen") == {1: 4, 2: 8}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("views -- --batch-sise 2 --nope", "did you mean 'batch-size'?"),
        ("views -- --mine 2 --nope", "put --ignore mine nope before the --"),
        ("views -- train.py --lr 1", "only what follows the script's name"),
        ("views --lr 1", "go after a --"),
        ("views --processes 0 --", "processes cannot be 0"),
        ("views -- --lr", "lr cannot be True in the command line: it needs a value"),
        ("views -- --batch-size 0", "batch-size cannot be '0'"),
        ("views -- --size 100", "cannot run: image_size 100"),
        ("views -- --run-name 'a\nsteps: 1'", "control character"),
        ("groupdiff -- --model DiT_xxl", "unknown model 'DiT_xxl'"),
        ("encoder -- --list_datasets a b c --list_margins 1 2", "list_margins has 2 values"),
        ("grasp -- --opts epochs", "pairs of KEY VALUE"),
        ("grasp -- --opts scheduler_type Cosine", "unknown scheduler_type 'Cosine' in --opts"),
        ("grasp -- --config absent.yaml", "absent.yaml"),
        ("grasp -- --config", "needs a file"),
        ("motion -- --override 'dirs={deps: &a [*a]}'", "has an alias"),
        ("motion -- --override seed", "key=value"),
        ("motion -- --override trainer.devices=auto", "give --processes"),
        ("motion -- --override exp_name=${exp_name}", "refers to itself"),
        ("motion -- --override exp_name=${oc.env:HOME}", "which is not set"),
    ],
)
def test_a_mistake_gets_one_message(command, message):
    recipe, *arguments = shlex.split(command)
    done = cli(recipe, "translate", *arguments)
    assert (done.status, done.out) == (2, "") and message in done.err


@pytest.mark.parametrize("recipe", ROWS)
def test_reference_changes_settings_and_names_what_still_differs(recipe):
    corrected, kept = (cli(recipe, "translate", "--json", *flag, "--").json() for flag in ((), ("--reference",)))
    added = [name for name in kept["notes"] if name not in corrected["notes"]]
    assert kept["config"] != corrected["config"] and any("cannot restore" in name for name in added)
    assert not any("cannot restore" in name for name in corrected["notes"])


def test_a_repeated_flag_is_noted():
    found = cli("views", "translate", "--json", "--", "--data-path", "/a", "--data-path", "/b").json()
    assert found["config"]["data"] == ["/b"] and "more than once" in found["notes"]["data-path"]


def test_an_unknown_option_can_be_left_out_on_purpose():
    printed = succeed(cli("views", "translate", "--ignore", "json", "--", "--json")).out
    assert "json: it was named in --ignore" in printed and yaml.safe_load(printed)["preset"] == "B"


SMALL = {
    "encoder": (
        "--list_batch_sizes 2 --backward_passes_per_step 2 --image_size 28 --image_size_video 28 --target_num 8",
        "--hidden-size 32 --num-attention-heads 1 --num-hidden-layers 1 --intermediate-size 8 --teacher pixels",
    ),
    "groupdiff": (
        "--model DiT_base --batch_size 4 --num_max_sample 2 --img_size 8 --patch_size 4"
        " --tokenizer pixels --num_sampling_steps 2",
        "--width 8 --depth 1 --heads 1",
    ),
    "grasp": (
        "--opts batch_size 4 input_size 64 word_dim 16 vis_dim 16 fpn_out 8,16,16 num_layers 1"
        " dim_ffn 8 scheduler_type StepLR",
        "--image-width 4 --image-layers 1 1 1 1 --vocabulary 99 --text-width 16 --text-layers 1",
    ),
    "views": ("--model XS --size 16 --num-frames 2 --fps 4 --max-val-steps 1", "--width 64 --depth 1"),
}


@pytest.mark.slow
@pytest.mark.parametrize("reference", [(), ("--reference",)], ids=["corrected", "reference"])
@pytest.mark.parametrize("recipe", SMALL)
def test_a_translation_trains(recipe, reference, tmp_path):
    (old, smaller), data = SMALL[recipe], find_recipe(recipe).example(tmp_path / "data").data
    (file := tmp_path / "new.yaml").write_text(
        succeed(cli(recipe, "translate", *reference, "--", *old.split())).out
    )
    brief = ("--data", data, "--out", tmp_path / "run", "--steps", 2, "--log-every", 1, "--workers", 0)
    succeed(cli(recipe, "train", "--config", file, *brief, *smaller.split()))
    assert list(column(tmp_path / "run", "loss")) == [1, 2]
