"""The names of all of the runtime's operators. On any other name, the runtime aborts the process."""

_ATEN = """
    _log_softmax.default _native_batch_norm_legit_no_training.default _softmax.default _to_copy.default
    _weight_int8pack_mm.default abs.default add.Tensor addmm.default amax.default amin.default
    arange.start_step argmax.default argmin.default avg_pool2d.default bitwise_and.Tensor
    bitwise_not.default bitwise_or.Tensor bmm.default cat.default clamp.default clone.default
    constant_pad_nd.default convolution.default cos.default div.Tensor div.Tensor_mode embedding.default
    eq.Scalar eq.Tensor exp.default expand_copy.default flip.default full.default full_like.default
    gather.default ge.Scalar ge.Tensor gelu.default grid_sampler_2d.default gt.Scalar gt.Tensor
    hardshrink.default hardsigmoid.default hardswish.default hardtanh.default index.Tensor
    index_select.default le.Scalar le.Tensor leaky_relu.default linear.default log10.default
    logical_and.default logical_or.default lt.Scalar lt.Tensor max_pool2d.default
    max_pool2d_with_indices.default mean.dim minimum.default mm.default mul.Tensor
    native_group_norm.default native_layer_norm.default ne.Scalar neg.default ones.default
    ones_like.default permute.default permute_copy.default pixel_shuffle.default pow.Tensor_Scalar
    pow.Tensor_Tensor relu.default relu6.default repeat.default repeat_interleave.self_int round.default
    rsqrt.default scalar_tensor.default select.int select_copy.int sigmoid.default sin.default
    slice.Tensor slice_copy.Tensor split_with_sizes_copy.default sqrt.default squeeze_copy.dims
    sub.Tensor sum.dim_IntList tan.default tanh.default unfold_copy.default unsqueeze_copy.default
    upsample_bilinear2d.vec upsample_nearest2d.vec var.dim view_copy.default where.self zeros.default
    zeros_like.default
"""
_ET_VK = """
    adamw_step.default apply_rotary_emb.default apply_rotary_emb_hf.default
    apply_rotary_emb_interleaved.default conv1d_dw.default conv1d_pw.default conv2d_gemm.default
    conv2d_q8csw.default conv2d_q8ta_q8csw.default conv2d_q8ta_q8csw_q8to.default
    conv2d_q8ta_q8csw_q8to_dw.default conv_with_clamp.default embedding_q4gsw.default fused_ce.default
    grid_priors.default linear_dW.default linear_dq8ca_q4gsw.default linear_q4gsw.default
    linear_q4gsw_backward.default linear_q8csw.default linear_q8ta_q8csw.default linear_qcs4w.default
    prepack.default q4gsw_linear.default q4gsw_requant.default q8ta_add.default q8ta_conv2d.default
    q8ta_conv2d_dw.default q8ta_conv2d_general.default q8ta_conv2d_im2col.default q8ta_conv2d_pw.default
    q8ta_conv2d_transposed.default q8ta_linear.default q8ta_linear_gemv.default
    q8ta_pixel_shuffle.default q8ta_relu.default rms_norm.default sdpa.default select_as_symint.default
"""
_OTHERS = """
    add conv_with_clamp.default dim_order_ops._to_dim_order_copy.default
    etvk.choose_qparams_per_row.default etvk.test_conv2d_q8ta_q8csw_q8to.default floordiv
    llama.custom_sdpa.default mul quantized_decomposed.dequantize_per_tensor.default
    quantized_decomposed.quantize_per_tensor.default sdpa_with_kv_cache.default sub sym_size.int
    testing.compute_attn_weight_with_kv_cache.default torchao.choose_qparams_affine.default
    update_cache.default
"""

REGISTERED = frozenset(
    prefix + name
    for prefix, names in (("aten.", _ATEN), ("et_vk.", _ET_VK), ("", _OTHERS))
    for name in names.split()
)
