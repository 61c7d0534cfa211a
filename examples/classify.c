/* Prints an image's five likeliest classes, by an ImageNet classifier in a model file.
 *
 *     python -m torch_cairn export microsoft/resnet-50 resnet.cairn
 *     cc classify.c $(pkg-config --cflags --libs cairn)
 *     ./a.out resnet.cairn photo.ppm
 */
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include <cairn/cairn.h>

enum { TOP = 5, COLOURS = 3, LONGEST_SIDE = 1 << 15 };

/* ImageNet's convention: the middle 224 of 256 pixels, and each colour's mean and deviation. */
static const double kept_share = 224.0 / 256;
static const double means[COLOURS] = {0.485, 0.456, 0.406};
static const double deviations[COLOURS] = {0.229, 0.224, 0.225};

static void require(bool condition, const char *message) {
    if (!condition) {
        fprintf(stderr, "%s\n", message);
        exit(1);
    }
}

static void check(cairn_status status) {
    require(status == CAIRN_OK, cairn_last_error());
}

static cairn_tensor allocate(cairn_stream *stream, cairn_dtype dtype, int rank,
                             const int64_t *shape) {
    cairn_tensor tensor;
    check(cairn_tensor_allocate(stream, dtype, rank, shape, &tensor));
    return tensor;
}

/* The next number of a PPM's header. Spaces and comments come before it, and one space after. */
static int64_t read_number(FILE *file, int64_t largest) {
    int c = fgetc(file);
    for (bool in_comment = false; c != EOF && (in_comment || isspace(c) || c == '#');) {
        in_comment = c == '#' || (in_comment && c != '\n');
        c = fgetc(file);
    }
    int64_t number = 0;
    for (; isdigit(c) && number <= largest; c = fgetc(file))
        number = 10 * number + (c - '0');
    require(isspace(c) && number > 0 && number <= largest,
            "the image must have 8 bits a colour, and 1 to 32768 pixels a side");
    return number;
}

/* Gives float32 [1, colours, height, width], from 0 to 1. */
static cairn_tensor read_ppm(cairn_stream *stream, const char *path) {
    FILE *file = fopen(path, "rb");
    require(file, "cannot open the image");
    char magic[2];
    require(fread(magic, 1, 2, file) == 2 && magic[0] == 'P' && magic[1] == '6',
            "the image is not a binary PPM");
    int64_t width = read_number(file, LONGEST_SIDE);
    int64_t height = read_number(file, LONGEST_SIDE);
    int64_t white = read_number(file, UINT8_MAX);
    size_t size = (size_t)(height * width * COLOURS);
    void *bytes = malloc(size);
    require(bytes, "out of memory");
    require(fread(bytes, 1, size, file) == size, "the image is cut short");
    fclose(file);

    cairn_tensor pixels = allocate(stream, CAIRN_UINT8, 4, (int64_t[]){1, height, width, COLOURS});
    check(cairn_tensor_write(stream, &pixels, bytes, size));
    free(bytes);
    check(cairn_tensor_transpose(&pixels, 2, 3, &pixels));
    check(cairn_tensor_transpose(&pixels, 1, 2, &pixels));
    cairn_tensor image = allocate(stream, CAIRN_FLOAT32, 4, pixels.shape);
    cairn_value ratio[] = {cairn_tensor_value(&pixels), cairn_real_value((double)white)};
    check(cairn_map(stream, CAIRN_DIV, &image, ratio, 2));
    cairn_buffer_free(pixels.buffer);
    return image;
}

/* Crops the middle square, resizes it by averaging, and normalises each colour. */
static void prepare(cairn_stream *stream, const cairn_tensor *out, cairn_tensor image) {
    int64_t shorter = image.shape[2] < image.shape[3] ? image.shape[2] : image.shape[3];
    int64_t side = shorter - (int64_t)((double)shorter * (1 - kept_share));
    for (int axis = 2; axis < 4; axis++)
        check(cairn_tensor_slice(&image, axis, (image.shape[axis] - side) / 2, side, &image));
    cairn_tensor resized = allocate(stream, CAIRN_FLOAT32, 4, out->shape);
    cairn_pooling average = {.kind = CAIRN_AVERAGE_POOLING, .is_adaptive = true};
    check(cairn_pooling_forward(stream, &resized, &image, &average));
    for (int colour = 0; colour < COLOURS; colour++) {
        cairn_tensor plane;
        check(cairn_tensor_slice(&resized, 1, colour, 1, &plane));
        cairn_value operands[] = {cairn_tensor_value(&plane), cairn_real_value(means[colour])};
        check(cairn_map(stream, CAIRN_SUB, &plane, operands, 2));
        operands[1] = cairn_real_value(deviations[colour]);
        check(cairn_map(stream, CAIRN_DIV, &plane, operands, 2));
    }
    check(cairn_copy(stream, out, &resized));
    cairn_buffer_free(resized.buffer);
}

static void print_top(cairn_stream *stream, const cairn_tensor *scores) {
    int64_t classes[TOP];
    int64_t count = scores->shape[1] < TOP ? scores->shape[1] : TOP;
    cairn_tensor top = allocate(stream, CAIRN_INT64, 2, (int64_t[]){1, count});
    check(cairn_sort(stream, NULL, &top, scores, 1, true));
    check(cairn_tensor_read(stream, &top, classes, (size_t)count * sizeof *classes));
    for (int64_t i = 0; i < count; i++)
        printf("%" PRId64 "\n", classes[i]);
    cairn_buffer_free(top.buffer);
}

int main(int argc, char **argv) {
    require(argc == 3, "usage: classify MODEL IMAGE.ppm");
    cairn_stream *stream = NULL;
    cairn_model *model = NULL;
    cairn_session *session = NULL;
    check(cairn_default_stream(&stream));
    cairn_tensor image = read_ppm(stream, argv[2]);
    check(cairn_model_open(stream, argv[1], &model));
    check(cairn_session_create(model, stream, &session));

    /* The file gives the input's name, dtype and size. Ask for its variant for one image. */
    const cairn_entry *entry = cairn_model_entry(model, 0);
    require(entry->input_count == 1 && entry->inputs[0].tensor.rank == 4 &&
                entry->output_count > 0 && entry->outputs[0].tensor.rank == 2,
            "the model must take images, and give a score for each class");
    cairn_named_tensor input = entry->inputs[0];
    int64_t shape[] = {1, COLOURS, input.tensor.shape[2], input.tensor.shape[3]};
    input.tensor = allocate(stream, input.tensor.dtype, 4, shape);
    check(cairn_model_find(model, entry->name, &input, 1, &entry));
    cairn_named_tensor scores = entry->outputs[0];
    scores.tensor = allocate(stream, scores.tensor.dtype, scores.tensor.rank, scores.tensor.shape);

    prepare(stream, &input.tensor, image);
    check(cairn_session_call(session, stream, entry, &input, 1, &scores, 1));
    print_top(stream, &scores.tensor);

    cairn_buffer_free(image.buffer);
    cairn_buffer_free(input.tensor.buffer);
    cairn_buffer_free(scores.tensor.buffer);
    cairn_session_destroy(session);
    cairn_model_close(model);
    return 0;
}
