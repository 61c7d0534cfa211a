#include "calls.h"

#include "cairn/private.h"
#include "cairn/private_attention.h"
#include "cairn/private_int8.h"

static source *from;
static cairn_stream *stream;
static cairn_generator *generator;

/* Arguments are drawn before the call that takes them, since C leaves their order open. */
typedef struct drawn {
    const cairn_tensor *t[MOST_TENSORS];
    int64_t n[2];
    double r[4];
    bool flags[3];
} drawn;

#define CALL(call) (from->is_heavy && !cairn_stream_is_capturing(stream) ? CAIRN_OK : (call))

/* The tensors' axes have spaces between them, a dot for none, and a ? if they may be left out. */
static drawn draw(const char *tensors, int first_bound, int second_bound) {
    drawn out = {0};
    for (int i = 0; *tensors; i++) {
        char axes[8] = "";
        bool is_optional = false;
        for (int length = 0; *tensors && *tensors != ' '; tensors++) {
            is_optional |= *tensors == '?';
            if (*tensors != '?' && *tensors != '.')
                axes[length++] = *tensors;
        }
        tensors += *tensors == ' ';
        out.t[i] = (is_optional ? tensor_or_none : tensor)(from, axes);
    }
    out.n[0] = integer(from, first_bound);
    out.n[1] = integer(from, second_bound);
    for (int i = 0; i < CAIRN_LENGTH(out.r); i++)
        out.r[i] = real(from);
    for (int i = 0; i < CAIRN_LENGTH(out.flags); i++)
        out.flags[i] = below(&from->in, 2);
    return out;
}

/* An array's element cannot be NULL. */
static cairn_tensor or_nothing(const cairn_tensor *view) {
    return view ? *view : (cairn_tensor){0};
}

static cairn_status map(void) {
    static const char *const shapes[] = {"abc", "abc", "bc", "a1c", "", "Babc", "Iabc"};
    const cairn_tensor *out = tensor(from, one_in(&from->in, 6) ? "Babc" : "abc");
    const cairn_function function = (cairn_function)integer(from, CAIRN_ROUND_DECIMALS + 2);
    cairn_value inputs[5];
    cairn_tensor described;
    const bool takes_one =
        function < CAIRN_ADD || (function >= CAIRN_HARDSIGMOID && function < CAIRN_ATAN2);
    int count = takes_one ? 1 : function < CAIRN_ADD_SCALED ? 2 : 2 + below(&from->in, 4);
    count = one_in(&from->in, 16) ? below(&from->in, 7) - 1 : count;
    for (int i = 0; i < count; i++)
        inputs[i] = value(from, PICK(&from->in, shapes));
    cairn_map_describe(function, inputs, count, &described);
    return CALL(cairn_map(stream, function, out, inputs, count));
}

static cairn_status layout(void) {
    const int which = below(&from->in, 5);
    const drawn d = draw(which < 4 ? "abc abc" : "a4c a1c a3c", 3, 3);
    const cairn_value start = value(from, NULL);
    const cairn_value step = value(from, "");
    const cairn_tensor parts[] = {or_nothing(d.t[1]), or_nothing(d.t[2])};
    switch (which) {
    case 0:
        return CALL(cairn_copy(stream, d.t[0], d.t[1]));
    case 1:
        return CALL(cairn_fill(stream, d.t[0], step));
    case 2:
        return CALL(cairn_arange(stream, d.t[0], start, step));
    case 3:
        return CALL(cairn_triangle(stream, d.t[0], d.t[1], d.flags[0], d.n[0]));
    default:
        return CALL(
            cairn_concat(stream, d.t[0], parts, d.flags[0] && d.flags[1] ? -1 : 2, (int)d.n[0]));
    }
}

static cairn_status views(void) {
    const drawn d = draw("abc", 3, 3);
    const int axis = (int)integer(from, 3);
    cairn_tensor view;
    cairn_status status = d.flags[0] ? cairn_tensor_slice(d.t[0], axis, d.n[0], d.n[1], &view)
                                     : cairn_tensor_transpose(d.t[0], axis, (int)d.n[0], &view);
    return status == CAIRN_OK ? CALL(cairn_fill(stream, &view, cairn_integer_value(1))) : status;
}

static cairn_status along_axes(void) {
    static const char *const shapes[] = {"a1c abc", "11c abc",        "Iab1 abc",      "B111 abc",
                                         "abc abc", "abc? Iabc? abc", "ab1? Iab1? abc"};
    const int shape = below(&from->in, CAIRN_LENGTH(shapes));
    const drawn d = draw(shapes[shape], CAIRN_NORM_INF + 2, 3);
    if (shape >= 5)
        return CALL(cairn_sort(stream, d.t[0], d.t[1], d.t[2], (int)d.n[1], d.flags[0]));
    if (shape == 4 && d.flags[0])
        return CALL(cairn_scan(stream, (cairn_reduction)(d.n[0] % 3), d.t[0], d.t[1], (int)d.n[1]));
    if (d.flags[1] && d.flags[2])
        return CALL(cairn_variance(stream, d.t[0], d.t[1], d.r[0], d.flags[0]));
    return CALL(cairn_reduce(stream, (cairn_reduction)d.n[0], d.t[0], d.t[1]));
}

static cairn_status indexed(void) {
    static const char *const shapes[] = {"adc abc Id", "dec abc Ide Ie", "adc abc Iadc"};
    const int shape = below(&from->in, CAIRN_LENGTH(shapes));
    const drawn d = draw(shapes[shape], 4, 1);
    const cairn_tensor indices[] = {or_nothing(d.t[2]), or_nothing(d.t[3])};
    const int axis = (int)(d.n[1] ? d.n[1] : shape != 1);
    const int count = one_in(&from->in, 16) ? below(&from->in, 4) - 1 : 1 + (shape == 1);
    const unsigned flags = (unsigned)d.n[0];
    if (shape == 2)
        return d.flags[0] ? CALL(cairn_gather(stream, d.t[0], d.t[1], axis, d.t[2], flags))
                          : CALL(cairn_scatter(stream, d.t[1], d.t[0], axis, d.t[2], flags));
    return d.flags[0] ? CALL(cairn_take(stream, d.t[0], d.t[1], axis, indices, count, flags))
                      : CALL(cairn_put(stream, d.t[1], d.t[0], axis, indices, count, flags));
}

static cairn_status matmuls(void) {
    static const char *const shapes[] = {"ac ab bc c?", "dac dab 1bc a1?", "ac ab I2 bc bc c c",
                                         "dac ab bc Id"};
    const int shape = below(&from->in, CAIRN_LENGTH(shapes));
    const drawn d = draw(shapes[shape], 1, 1);
    const cairn_tensor weights[] = {or_nothing(d.t[3]), or_nothing(d.t[4])};
    const cairn_tensor biases[] = {or_nothing(d.t[5]), or_nothing(d.t[6])};
    if (shape == 2 && d.t[2] && d.t[2]->shape[0] > 2)
        return CAIRN_OK; /* the arrays are not that long */
    if (shape == 2)
        return CALL(cairn_grouped_matmul(stream, d.t[0], d.t[1], weights,
                                         d.flags[0] ? biases : NULL, d.t[2]));
    if (shape == 3)
        return CALL(cairn_grouped_matmul_by_depth(stream, d.t[0], d.t[1], d.t[2], d.t[3]));
    return CALL(cairn_matmul(stream, d.t[0], d.t[1], d.t[2], d.t[3], d.r[0], d.r[1]));
}

static cairn_status convolution(void) {
    static const char *const shapes[] = {
        "acd abd cb3 c? abd? cb3? c?", "acde abde cb33 c? abde? cb33? c?",
        "abde abde b133 b? abde? b133? b?", "abd2e abd2e bb313 b? abd2e? bb313? b?"};
    const int shape = below(&from->in, CAIRN_LENGTH(shapes));
    const drawn d = draw(shapes[shape], 3, 3);
    cairn_convolution how = {{1, 1, 1},  {1, shape != 3, 1},
                             {1, 1, 1},  shape == 2 ? from->sizes[1] : 1,
                             d.flags[0], d.flags[1]};
    if (one_in(&from->in, 3)) {
        how.stride[0] += d.n[0] % INT32_MAX;
        how.padding[0] = d.n[1];
        how.dilation[0] = integer(from, 4);
    }
    return one_in(&from->in, 2)
               ? CALL(cairn_convolution_forward(stream, d.t[0], d.t[1], d.t[2], d.t[3], &how))
               : CALL(cairn_convolution_backward(stream, d.t[4], d.t[5], d.t[6], d.t[0], d.t[1],
                                                 d.t[2], &how));
}

static cairn_status attention(void) {
    const bool is_backward = below(&from->in, 2);
    const drawn d = draw(is_backward ? "abcd a1ed a1ef ce? abcf Fabc I2? abcd a1ed a1ef abcf"
                                     : "abcd abed abef Bace? abcf Fabc? I2?",
                         3, 1);
    for (int i = 0; i < 2 && d.t[i]; i++) /* queries and keys of width 0 still have scores */
        from->is_heavy |= d.t[i]->shape[0] > 99 || d.t[i]->shape[1] > 99 || d.t[i]->shape[2] > 99;
    const cairn_attention given = {
        d.t[0],     d.t[1], d.t[2], d.t[3], d.r[0], d.flags[1] ? d.r[1] : 0,
        d.flags[0], d.n[0], d.t[4], d.t[5], d.t[6]};
    return is_backward
               ? CALL(cairn_attention_backward(stream, d.t[7], d.t[8], d.t[9], d.t[10], &given))
               : CALL(cairn_attention_forward(stream, generator, &given));
}

static cairn_status paged_attention(void) {
    const bool is_packed = below(&from->in, 2);
    const drawn d = draw(is_packed ? "1bcd a1ed a1ef 1bcf F1bc? Ia3? Ia? Ia? B1bce? b?"
                                   : "abcd abed abef abcf Fabc? Ia3? Ia? Ia2? a1ce? b? abc2? abe2?",
                         3, 3);
    const int64_t ends[] = {below(&from->in, 3), integer(from, 4), integer(from, 6)};
    const int64_t count = below(&from->in, CAIRN_LENGTH(ends) + 1);
    const cairn_paged_attention given = {
        .query = d.t[0],
        .key = {.data = d.t[1]},
        .value = {.data = d.t[2]},
        .out = d.t[3],
        .logsumexp = d.t[4],
        .table = d.t[5],
        .queries = {d.t[6], is_packed && !d.t[6] ? ends : NULL, count, is_packed},
        .keys = {d.t[7], d.t[5] && !d.t[7] ? ends : NULL, count, is_packed && d.flags[0]},
        .mask = d.t[8],
        .sinks = d.t[9],
        .query_rope = d.t[10],
        .key_rope = d.t[11],
        .scale = d.r[0],
        .before = d.n[0],
        .after = d.n[1],
        .aligns_ends = d.flags[1]};
    return CALL(cairn_paged_attention_forward(stream, &given));
}

static cairn_status norms(void) {
    const int which = below(&from->in, 4);
    if (which == 3) {
        const drawn d = draw("abc abc b b b? b?", 1, 1);
        return CALL(cairn_batch_norm_inference(stream, d.t[0], d.t[1], d.t[2], d.t[3], d.t[4],
                                               d.t[5], d.r[0]));
    }
    const drawn d = draw(which == 2 ? "abc c? c? Fab1? Fab1 abc? abc c? c?"
                                    : "abc c? c? Fab1? Fab1 abc abc abc",
                         1, 1);
    const cairn_norm norm = {d.t[0], d.t[1], d.t[2], (int)(d.n[0] ^ 1), d.r[0], d.t[3], d.t[4]};
    if (which == 2)
        return CALL(cairn_norm_backward(stream, d.t[5], d.t[7], d.t[8], d.t[6], &norm));
    return which ? CALL(cairn_add_norm_forward(stream, d.t[5], d.t[6], d.t[7], &norm))
                 : CALL(cairn_norm_forward(stream, d.t[5], &norm));
}

static cairn_status channel_norms(void) {
    const bool has_groups = below(&from->in, 2);
    const drawn d =
        draw(has_groups ? "abc b? b? a1 a1 abc abc? b? b?" : "abc b? b? b? b? abc abc? b? b? b? b?",
             2, 1);
    const cairn_channel_norm norm = {d.t[0],  d.t[1], d.t[2], d.n[1] ^ has_groups,
                                     d.r[0],  d.t[3], d.t[4], d.t[9],
                                     d.t[10], d.r[1]};
    return d.flags[0]
               ? CALL(cairn_channel_norm_forward(stream, d.t[5], &norm))
               : CALL(cairn_channel_norm_backward(stream, d.t[6], d.t[7], d.t[8], d.t[5], &norm));
}

static cairn_status images(void) {
    const int which = below(&from->in, 8);
    const drawn d = draw(which == 7   ? "ab4d ab4d"
                         : which == 6 ? "a4cd a1ef"
                                      : "abcd abef Iabef?",
                         4, 3);
    cairn_pooling pooling = {.kind = (cairn_pooling_kind)(d.n[0] / 2),
                             .is_adaptive = d.flags[0],
                             .counts_padding = d.flags[1],
                             .divisor = d.n[1],
                             .indices = d.t[2]};
    const cairn_interpolation resizing = {
        (cairn_interpolation_mode)d.n[0], d.flags[0], {d.r[0], d.r[1], d.r[2]}};
    const cairn_padding_mode mode = (cairn_padding_mode)d.n[0];
    int64_t before[CAIRN_MAX_RANK] = {0};
    for (int i = 0; i < 2; i++) {
        pooling.taps[i] = integer(from, 8);
        pooling.stride[i] = integer(from, 2) ^ 3;
        pooling.dilation[i] = integer(from, 1) ^ (d.flags[2] ? 1 : 2);
        before[2 + i] = pooling.padding[i] = integer(from, 4);
    }
    switch (which) {
    case 0:
        return CALL(cairn_pooling_forward(stream, d.t[1], d.t[0], &pooling));
    case 1:
        return CALL(cairn_pooling_backward(stream, d.t[0], d.t[1], &pooling));
    case 2:
        return CALL(cairn_interpolate(stream, d.t[1], d.t[0], &resizing));
    case 3:
        return CALL(cairn_interpolate_backward(stream, d.t[0], d.t[1], &resizing));
    case 4:
        return CALL(cairn_pad(stream, d.t[1], d.t[0], mode, before, cairn_real_value(d.r[0])));
    case 5:
        return CALL(cairn_pad_backward(stream, d.t[0], d.t[1], mode, before));
    case 6:
        return CALL(cairn_pixel_shuffle(stream, d.t[1], d.t[0], d.n[1], d.flags[0]));
    default:
        return CALL(cairn_channel_shuffle(stream, d.t[1], d.t[0], d.n[1]));
    }
}

static cairn_status layers(void) {
    const int which = below(&from->in, 5);
    const drawn d = draw(which == 4 ? "abc abc bc 1c" : "abc abc abc abc abc", 4, 3);
    const cairn_softmax_kind kind = (cairn_softmax_kind)d.n[0];
    switch (which) {
    case 0:
        return CALL(cairn_softmax(stream, kind, d.t[0], d.t[1], (int)d.n[1]));
    case 1:
        return CALL(cairn_softmax_backward(stream, kind, d.t[0], d.t[1], d.t[2], (int)d.n[1]));
    case 2:
        return CALL(cairn_swiglu(stream, d.t[0], d.t[1], d.t[2]));
    case 3:
        return CALL(cairn_swiglu_backward(stream, d.t[0], d.t[1], d.t[2], d.t[3], d.t[4]));
    default:
        return CALL(cairn_rotary(stream, d.t[0], d.t[1], d.t[2], d.t[3], (unsigned)d.n[0]));
    }
}

static cairn_status cells(void) {
    static const char *const shapes[] = {"ab ab ab", "ab ab ab", "a1 a3 a3 a1 a1 a1 a3 a3",
                                         "a1 a4 a4 a1 a1 a1"};
    const int kind = below(&from->in, CAIRN_LENGTH(shapes));
    const drawn d = draw(shapes[kind], CAIRN_CELL_LSTM + 2, 1);
    const cairn_cell cell = {(cairn_cell_kind)(one_in(&from->in, 16) ? d.n[0] : kind), d.t[1],
                             d.t[6], d.t[3]};
    if (d.flags[0])
        return CALL(cairn_cell_backward(stream, d.t[2], d.t[7], d.t[4], d.t[0], d.t[5], &cell));
    return CALL(cairn_cell_forward(stream, d.t[0], d.t[6] ? NULL : d.t[4], &cell));
}

static cairn_status losses(void) {
    const drawn d = draw(below(&from->in, 3) ? "ab Ia b? . . ab" : "ab Ia b? . a ab", 3, 3);
    const cairn_cross_entropy given = {
        d.t[0], d.t[1], d.t[2], d.flags[0], d.n[0], (cairn_loss_reduction)d.n[1], d.t[3]};
    return d.flags[1] ? CALL(cairn_cross_entropy_backward(stream, d.t[5], d.t[4], &given))
                      : CALL(cairn_cross_entropy_forward(stream, d.t[4], &given));
}

static cairn_status pointwise_losses(void) {
    const drawn d = draw(below(&from->in, 3) ? "ab ab b? b? . ab" : "ab ab b? b? ab ab", 6, 3);
    const cairn_pointwise_loss given = {(cairn_loss_kind)d.n[0],
                                        d.t[0],
                                        d.t[1],
                                        d.t[2],
                                        d.flags[0] && d.flags[2] ? d.t[3] : NULL,
                                        d.r[0],
                                        (cairn_loss_reduction)d.n[1]};
    return d.flags[1] ? CALL(cairn_pointwise_loss_backward(stream, d.t[5], d.t[4], &given))
                      : CALL(cairn_pointwise_loss_forward(stream, d.t[4], &given));
}

static cairn_status optimisers(void) {
    const drawn d = draw("ab ab F? F? ab ab ab?", 2, 1);
    const cairn_value rate = value(from, "F");
    const cairn_value count = value(from, "F");
    const cairn_step step = {d.t[0], d.t[1], rate, d.r[0], d.flags[0], d.t[2], d.t[3]};
    const cairn_sgd sgd = {d.t[6], d.r[1], d.r[2], d.flags[1], d.flags[2]};
    const cairn_adam adam = {d.t[4], d.t[5], d.t[6], count, d.r[1], d.r[2], d.r[3], d.flags[1]};
    return d.n[0] ? CALL(cairn_sgd_step(stream, &step, &sgd))
                  : CALL(cairn_adam_step(stream, &step, &adam));
}

static cairn_status loss_scaling(void) {
    const drawn d = draw("F F N ab c", 3, 4);
    const cairn_tensor grads[] = {or_nothing(d.t[3]), or_nothing(d.t[4])};
    const int count = (int)(d.n[0] > CAIRN_LENGTH(grads) || d.n[0] < 0 ? -1 : d.n[0]);
    return d.flags[0]
               ? CALL(cairn_unscale(stream, grads, count, d.t[0], d.t[1]))
               : CALL(cairn_update_scale(stream, d.t[1], d.t[2], d.t[0], d.r[0], d.r[1], d.n[1]));
}

static cairn_status draws(void) {
    static const char *const shapes[] = {"ab",         "ab",    "ab", "ab",    "ab",
                                         "ab Bab? ab", "ab I.", "a",  "Iac ab"};
    const int which = below(&from->in, CAIRN_LENGTH(shapes));
    const drawn d = draw(shapes[which], 4, 100);
    const cairn_value chance = value(from, which == 4 ? "b" : NULL);
    switch (which) {
    case 0:
        return CALL(cairn_uniform(stream, generator, d.t[0], d.r[0], d.r[1]));
    case 1:
        return CALL(cairn_normal(stream, generator, d.t[0], d.r[0], d.r[1]));
    case 2:
        return CALL(cairn_exponential(stream, generator, d.t[0], d.r[0]));
    case 3:
        return CALL(cairn_integers(stream, generator, d.t[0], d.n[0], d.n[1]));
    case 4:
        return CALL(cairn_bernoulli(stream, generator, d.t[0], chance));
    case 5:
        return CALL(cairn_dropout(stream, generator, d.t[0], d.t[1], d.t[2], d.r[0]));
    case 6:
        return CALL(cairn_draw_seeded(stream, (cairn_seeded_kind)d.n[0], d.t[0], d.t[1]));
    case 7:
        return CALL(cairn_permutation(stream, generator, d.t[0]));
    default:
        return CALL(cairn_multinomial(stream, generator, d.t[0], d.t[1], d.flags[0]));
    }
}

/* The packed tensor mostly has the shape that its format needs, over whatever bytes are there. */
static cairn_status quantized(void) {
    static const char *const shapes[] = {"ab ac b? Id?", "bc", "dc Id?", "ac ab Id?",
                                         "Ubc be be? Sbf? Sbf?"};
    const int which = below(&from->in, CAIRN_LENGTH(shapes));
    if (one_in(&from->in, 2)) { /* whole groups, so that their count can be right */
        from->sizes[4] = 1 + below(&from->in, 3);
        from->sizes[5] = from->sizes[4] << below(&from->in, 3);
        from->sizes[2] = from->sizes[4] * 32 * (1 + below(&from->in, 2));
    }
    const drawn d = draw(shapes[which], 3, 3);
    const cairn_tensor *ends = which == 0 ? d.t[3] : which == 3 ? d.t[2] : NULL;
    cairn_quantized weight = {or_nothing(tensor(from, "ab")),
                              {.group = (int)(32 * (uint32_t)d.n[0] + 32),
                               .subgroup = (int)(16 * (uint32_t)d.n[1]),
                               .scale_dtype = from->dtype,
                               d.flags[0],
                               d.flags[1]},
                              from->sizes[1],
                              from->sizes[2]};
    weight.format.bits = 4 + below(&from->in, 5);
    int64_t shape[2];
    if (!one_in(&from->in, 16) &&
        cairn_packed_shape(&weight.format, weight.rows, weight.columns, shape) == CAIRN_OK) {
        weight.packed = (cairn_tensor){weight.packed.buffer, below(&from->in, 3), CAIRN_UINT8, 2,
                                       {shape[0], shape[1]}, {shape[1], 1}};
        if (ends)
            weight.packed = (cairn_tensor){
                weight.packed.buffer, 0, CAIRN_UINT8, 3, {from->sizes[3], shape[0], shape[1]},
                {1, shape[1], 1}};
    }
    switch (which) {
    case 0:
        return CALL(cairn_quantized_matmul(stream, d.t[0], d.t[1], &weight, d.t[2], ends));
    case 1:
        return CALL(cairn_quantize(stream, &weight, d.t[0]));
    case 2:
        return CALL(cairn_dequantize(stream, d.t[0], &weight, d.t[1]));
    case 3:
        return CALL(cairn_quantized_matmul_backward(stream, d.t[0], d.t[1], &weight, ends));
    default:
        return CALL(cairn_pack_codes(
            stream, &weight, &(cairn_weight_codes){d.t[0], d.t[1], d.t[2], d.t[3], d.t[4]}));
    }
}

static cairn_status narrow_numbers(void) {
    static const char *const shapes[] = {"Uab ab", "ab Uab", "Sab Fa1 ab b?", "Sab ab b? b? a1? b?",
                                         "ab Nab Nb? b? a1? b?"};
    const int which = below(&from->in, CAIRN_LENGTH(shapes));
    const drawn d = draw(shapes[which], CAIRN_FLOAT8_E8M0FNU + 2, 10);
    const cairn_float8_format format = (cairn_float8_format)d.n[0];
    const int bits = (int)d.n[1];
    if (which < 2)
        return CALL(
            (which ? cairn_float8_decode : cairn_float8_encode)(stream, format, d.t[0], d.t[1]));
    if (which == 2)
        return CALL(cairn_quantize_rows(stream, d.t[0], d.t[1], d.t[2], d.t[3], bits));
    const cairn_rescaling given = {d.t[1], d.t[2], d.t[3], d.t[4], d.t[5], d.flags[0], bits};
    return CALL(cairn_rescale(stream, d.t[0], &given));
}

static cairn_status provide_rows(void *given, int64_t rows, cairn_tensor *out) {
    *out = *(const cairn_tensor *)given;
    out->shape[0] = rows;
    return CAIRN_OK;
}

static cairn_status nonzero(void) {
    const drawn d = draw("abc I13", 1, 1);
    cairn_tensor out = or_nothing(d.t[1]);
    return cairn_stream_is_capturing(stream)
               ? CAIRN_OK
               : CALL(cairn_nonzero(stream, provide_rows, &out, d.t[0]));
}

/* Touches both ends of each range, and of its scratch memory. */
static const char *touch_ends(const cairn_instance *instance) {
    char *scratch = instance->scratch;
    scratch[0] = scratch[instance->scalars[0] - 1] = 0;
    for (int i = 0; i < instance->operand_count; i++) {
        cairn_byte_range range = instance->ranges[i];
        if (range.size > 0 && instance->operands[i].access == CAIRN_READ)
            scratch[0] = (char)(range.data[0] ^ range.data[range.size - 1]);
        else if (range.size > 0)
            range.data[0] = range.data[range.size - 1] = scratch[0];
    }
    return scratch[0] == 1 ? "it read a 1" : NULL;
}

static cairn_status dispatch(void) {
    const drawn d = draw("ab abc Id", 4, 100);
    const uint64_t scratch_size = (uint64_t)d.n[1] | 1;
    const cairn_dispatch_routine routine = {"touch_ends", touch_ends, NULL,
                                            scratch_size, d.r[0],     true};
    const int32_t grid[] = {(int8_t)d.n[0], 1 + d.flags[0], 1 + d.flags[1]};
    const cairn_operand operands[] = {{or_nothing(d.t[1]), CAIRN_READ},
                                      {or_nothing(d.t[0]), CAIRN_READ_WRITE},
                                      {or_nothing(d.t[2]), CAIRN_READ_WRITE}};
    return CALL(cairn_dispatch(stream, &routine, grid, operands, 2 + d.flags[2], &scratch_size, 1));
}

cairn_status call_some_op(source *given, cairn_stream *on, cairn_generator *drawing) {
    static cairn_status (*const families[])(void) = {map,           map,
                                                     map,           layout,
                                                     views,         along_axes,
                                                     along_axes,    indexed,
                                                     matmuls,       attention,
                                                     norms,         layers,
                                                     losses,        pointwise_losses,
                                                     optimisers,    draws,
                                                     quantized,     cells,
                                                     channel_norms, images,
                                                     images,        convolution,
                                                     dispatch,      paged_attention,
                                                     quantized,     narrow_numbers,
                                                     nonzero,       loss_scaling};
    from = given;
    stream = on;
    generator = drawing;
    begin_call(from);
    return PICK(&from->in, families)();
}
