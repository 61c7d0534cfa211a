"""The keywords that a launch takes beside the kernel's own arguments."""

import hashlib
from collections.abc import Mapping
from typing import Any

# They tune a GPU's or an Ascend card's compiler, and mean nothing on a CPU.
_IGNORED = """
    cluster_dims enable_reflect_ftz extern_libs launch_cooperative_grid launch_pdl maxnreg
    ptx_options ptx_version

    kpack matrix_instr_nonkdim schedule_hint waves_per_eu

    add_auto_scheduling auto_blockify_size auto_tile_and_bind_subblock
    auto_vectorize_v2_max_fused_ops_num bisheng_options buf_slot_num_of_crosscore
    buf_slot_num_of_gm buf_slot_num_of_veccore code_motion compile_mode compile_on_910_95
    disable_auto_cv_work_space_manage disable_auto_inject_block_sync disable_fma
    disable_size_align_for_cast disable_tightly_coupled_buffer_reuse enable_auto_bind_sub_block
    enable_auto_blockify enable_auto_vectorize_v2 enable_cce_vf_auto_sync
    enable_cce_vf_remove_membar enable_cube_block_merge enable_drop_unit_dims
    enable_dynamic_cv_pipeline enable_flatten enable_graph_optimize enable_hivm_auto_cv_balance
    enable_linearize enable_mask_fallback_conversion enable_mixed_cv enable_nd2nz_on_vector
    enable_persistent enable_preload enable_select_analysis enable_sync_block_lock
    enable_ubuf_saving enable_vf_fusion enable_warp_specialization force_simt_only
    force_simt_template hfusion_enable_multiple_consumer_fusion inject_barrier_all
    inject_block_all inter_cache_num intra_cache_num limit_auto_multi_buffer_buffer
    limit_auto_multi_buffer_of_local_buffer limit_auto_multi_buffer_only_for_local_buffer
    load_cache_num multibuffer multibuffer_mode num_buffers_warp_spec num_consumer_groups
    ops_reorder optimize_dynamic_offset optimize_epilogue plan_memory_strategy
    prevec_max_fused_ops_num reg_dec_producer reg_inc_consumer set_workspace_multibuffer
    shared_mem_dynamic_size storage_align superblock_factor sync_solver tile_mix_cube_loop
    tile_mix_vector_loop unit_flag use_bytecode vf_fusion_mode vf_merge_level
"""

_DEFAULTS = {
    # These four change no code, but programs read them back from a kernel's metadata.
    "num_warps": 4,
    "num_stages": 3,
    "num_ctas": 1,
    "enable_fp_fusion": True,
    "debug": False,
    "sanitize_overflow": True,
    "instrumentation_mode": "",
    "ir_override": None,
    # If false, the C is compiled at the first launch, or in a batch by the caller.
    "build_ahead": True,
}

# What Triton's front end asks of a backend's options.
_FIXED = {
    "backend_name": "npu",
    "arch": "cairn",
    "warp_size": 32,
    "supported_fp8_dtypes": ("fp8e4b8", "fp8e4nv", "fp8e5", "fp8e5b16"),
    "deprecated_fp8_dot_operand_dtypes": (),
    "default_dot_input_precision": "ieee",
    "allowed_dot_input_precisions": ("ieee", "tf32", "tf32x3", "bf16x3", "bf16x6"),
    "max_num_imprecise_acc_default": 0,
}


class Options:
    """Triton takes the names of the attributes for the keywords that are allowed."""

    debug: bool
    sanitize_overflow: bool
    build_ahead: bool

    def __init__(self, given: Mapping[str, Any]) -> None:
        vars(self).update(dict.fromkeys(_IGNORED.split()), **_FIXED)
        for name, default in _DEFAULTS.items():
            setattr(self, name, default if given.get(name) is None else given[name])
        # Its checks are assertions, so without `debug` they would only slow the compiler.
        self.sanitize_overflow = bool(self.debug and self.sanitize_overflow)

    def hash(self) -> str:
        return hashlib.sha256(repr(vars(self)).encode()).hexdigest()
