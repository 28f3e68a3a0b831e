/* Decodes a rectangle of a JPEG image with libjpeg-turbo, to the same pixels as a decode of the whole image.
 *
 * For the common kind of file, which has one sequential scan with Huffman codes, jpeg_huffman.h takes the place of the
 * library's entropy decoder. The library still does everything that rounds: the inverse DCT, the upsampling and the
 * conversion of colours. It reports an error by calling us, and we leave it with longjmp.
 */
#pragma once
#include <dlfcn.h>
#include <setjmp.h>
#include <stdio.h>

#include "jpeg_huffman.h"

/* Upsampled colour depends on the next pixels, so a margin is decoded on both sides. A progressive file that lacks
 * its last scans is smoothed over two more MCUs. The library itself looks after the rows above and below. */
#define UPSAMPLING_MARGIN 4
#define MAX_MCU_WIDTH 32
#define SMOOTHING_MARGIN (2 * MAX_MCU_WIDTH + UPSAMPLING_MARGIN)
#define MAX_EXTRA_WIDTH (2 * SMOOTHING_MARGIN + MAX_MCU_WIDTH)
#define ROWS_AT_ONCE 16

enum { REGION_DONE, REGION_DAMAGED, REGION_NO_MEMORY };

typedef struct {
    const uint8_t *data;
    size_t size;
    unsigned top, left, height, width; /* in the image as it is after the reduction */
    int channels;
    int reduction; /* 1, 2, 4 or 8 */
    int uses_own_huffman;
    uint8_t *pixels; /* room for `height` rows of `width + MAX_EXTRA_WIDTH` pixels */
    /* The results. `pixels` holds adjacent rows of `decoded_width` pixels, which begin at the column `decoded_left`. */
    unsigned decoded_left, decoded_width;
    char message[LIBJPEG_MESSAGE_SIZE];
} JpegRegion;

typedef struct {
    LibjpegDecoder decoder;
    LibjpegErrors errors;
    jmp_buf exit;
    JpegRegion *region;
    HuffmanScan *scan;
    size_t mcu; /* the one that the library asks for next */
    unsigned column, columns;
    unsigned first_wanted_column, last_wanted_column;
} RegionDecoding;

static Libjpeg libjpeg;

#define MEMBER(decoding, name) (libjpeg.version == 62 ? (decoding)->decoder.v62.name : (decoding)->decoder.v80.name)

/* The decoder is the first member of its RegionDecoding. */
static void on_error(void *decoder) {
    RegionDecoding *decoding = decoder;
    decoding->errors.format_message(decoder, decoding->region->message);
    int lacks_memory = strstr(decoding->region->message, "Insufficient memory") != NULL;
    longjmp(decoding->exit, lacks_memory ? REGION_NO_MEMORY : REGION_DAMAGED);
}

/* After a warning the library goes on, and makes up the pixels that it lacks. Only these leave all pixels intact. */
static const char *const HARMLESS_WARNINGS[] = {
    "extraneous bytes", "JFIF revision", "Adobe color", "Invalid SOS", "ICC",
};

static void on_message(void *decoder, int level) {
    RegionDecoding *decoding = decoder;
    int is_warning = level < 0;
    if (!is_warning) return;
    decoding->errors.format_message(decoder, decoding->region->message);
    for (size_t index = 0; index < sizeof HARMLESS_WARNINGS / sizeof *HARMLESS_WARNINGS; index++)
        if (strstr(decoding->region->message, HARMLESS_WARNINGS[index])) return;
    longjmp(decoding->exit, REGION_DAMAGED);
}

static __attribute__((noreturn)) void fail(RegionDecoding *decoding, const char *message) {
    snprintf(decoding->region->message, LIBJPEG_MESSAGE_SIZE, "%s", message);
    longjmp(decoding->exit, REGION_DAMAGED);
}

static void *allocate(RegionDecoding *decoding, size_t size) {
    void *memory = malloc(size);
    if (!memory) longjmp(decoding->exit, REGION_NO_MEMORY);
    return memory;
}

/* The library calls this for every MCU in turn, with no blocks in the rows that it skips. */
static int on_mcu(void *decoder, int16_t **blocks) {
    RegionDecoding *decoding = decoder;
    unsigned column = decoding->column;
    if (blocks && column >= decoding->first_wanted_column && column <= decoding->last_wanted_column) {
        const char *damage = decode_mcu_at(decoding->scan, decoding->mcu, blocks);
        if (damage) fail(decoding, damage);
    }
    decoding->mcu++;
    if (++decoding->column == decoding->columns) decoding->column = 0;
    return 1;
}

static const HuffmanTable *table_for(RegionDecoding *decoding, int number, int is_dc) {
    LibjpegCommon *common = &decoding->decoder.common;
    if (number < 0 || number > 3) fail(decoding, "it names an invalid Huffman table");
    const LibjpegHuffmanTable *stored = (is_dc ? common->dc_huff_tbl_ptrs : common->ac_huff_tbl_ptrs)[number];
    HuffmanTable *table = (is_dc ? decoding->scan->dc_tables : decoding->scan->ac_tables) + number;
    if (!table->is_built && !(stored && build_table(table, stored, is_dc)))
        fail(decoding, "a Huffman table is invalid");
    return table;
}

/* Call it when the library has started and been cropped, and has not read any coded data. */
static void replace_entropy_decoder(RegionDecoding *decoding) {
    JpegRegion *region = decoding->region;
    HuffmanScan *scan = decoding->scan = allocate(decoding, sizeof(HuffmanScan));
    scan->data = NULL;
    scan->interval_starts = NULL;
    for (int number = 0; number < 4; number++) scan->dc_tables[number].is_built = scan->ac_tables[number].is_built = 0;
    scan->block_count = MEMBER(decoding, blocks_in_MCU);
    for (int index = 0; index < scan->block_count; index++) {
        int number = MEMBER(decoding, MCU_membership[index]);
        const LibjpegComponent *component = MEMBER(decoding, cur_comp_info[number]);
        scan->blocks[index].component = number;
        scan->blocks[index].dc = table_for(decoding, component->dc_tbl_no, 1);
        scan->blocks[index].ac = table_for(decoding, component->ac_tbl_no, 0);
    }

    decoding->columns = MEMBER(decoding, MCUs_per_row);
    size_t mcu_count = (size_t)decoding->columns * MEMBER(decoding, MCU_rows_in_scan);
    size_t restart_interval = MEMBER(decoding, restart_interval);
    scan->interval_size = restart_interval ? restart_interval : mcu_count;
    size_t interval_count = (mcu_count + scan->interval_size - 1) / scan->interval_size;
    const uint8_t *coded = decoding->decoder.common.src->next_input_byte;
    const uint8_t *end = region->data + region->size;
    scan->interval_count = interval_count;
    scan->interval_starts = allocate(decoding, (interval_count + 1) * sizeof(size_t));
    scan->data = allocate(decoding, end - coded + SCAN_PADDING);
    remove_escapes(scan, coded, end);
    if (scan->interval_count < interval_count) fail(decoding, "a restart marker is missing");
    start_interval(scan, 0);

    int is_grey = decoding->decoder.common.num_components == 1;
    unsigned mcu_width = (is_grey ? 1 : MEMBER(decoding, max_h_samp_factor)) * 8 / region->reduction;
    decoding->first_wanted_column = region->decoded_left / mcu_width;
    decoding->last_wanted_column = (region->decoded_left + region->decoded_width - 1) / mcu_width;
    MEMBER(decoding, entropy)->decode_mcu = on_mcu;
}

static void crop_with_margin(RegionDecoding *decoding) {
    JpegRegion *region = decoding->region;
    unsigned image_width = decoding->decoder.common.output_width;
    unsigned margin = MEMBER(decoding, max_h_samp_factor) > 1 ? UPSAMPLING_MARGIN : 0;
    if (MEMBER(decoding, progressive_mode)) margin = SMOOTHING_MARGIN;
    unsigned right = region->left + region->width + margin;
    region->decoded_left = region->left > margin ? region->left - margin : 0;
    region->decoded_width = (right < image_width ? right : image_width) - region->decoded_left;
    libjpeg.crop_scanline(&decoding->decoder, &region->decoded_left, &region->decoded_width);
}

static void read_rows(RegionDecoding *decoding) {
    JpegRegion *region = decoding->region;
    size_t row_size = (size_t)region->decoded_width * region->channels;
    if (region->top) libjpeg.skip_scanlines(&decoding->decoder, region->top);
    for (unsigned done = 0; done < region->height;) {
        uint8_t *rows[ROWS_AT_ONCE];
        unsigned count = region->height - done < ROWS_AT_ONCE ? region->height - done : ROWS_AT_ONCE;
        for (unsigned row = 0; row < count; row++) rows[row] = region->pixels + (done + row) * row_size;
        count = libjpeg.read_scanlines(&decoding->decoder, rows, count);
        if (!count) fail(decoding, "its coded data ends early");
        done += count;
    }
}

static void create_decoder(RegionDecoding *decoding, int version) {
    decoding->decoder.common.err = libjpeg.std_error(&decoding->errors);
    decoding->errors.error_exit = on_error;
    decoding->errors.emit_message = on_message;
    size_t size = version == 62 ? sizeof decoding->decoder.v62 : sizeof decoding->decoder.v80;
    libjpeg.CreateDecompress(&decoding->decoder, version, size);
}

static void run_decoder(RegionDecoding *decoding) {
    JpegRegion *region = decoding->region;
    LibjpegCommon *common = &decoding->decoder.common;
    create_decoder(decoding, libjpeg.version);
    libjpeg.mem_src(&decoding->decoder, region->data, region->size);
    libjpeg.read_header(&decoding->decoder, 1);
    int has_one_huffman_scan = !MEMBER(decoding, progressive_mode) && !MEMBER(decoding, arith_code) &&
                               MEMBER(decoding, comps_in_scan) == common->num_components;
    common->out_color_space = region->channels == 1 ? LIBJPEG_GREY : region->channels == 3 ? LIBJPEG_RGB : LIBJPEG_CMYK;
    common->scale_num = 1;
    common->scale_denom = region->reduction;
    libjpeg.start_decompress(&decoding->decoder);
    int is_inside = region->top + region->height <= common->output_height &&
                    region->left + region->width <= common->output_width;
    if (!is_inside || common->output_components != region->channels)
        fail(decoding, "its headers contradict each other");
    crop_with_margin(decoding);
    if (region->decoded_width > region->width + MAX_EXTRA_WIDTH) fail(decoding, "its blocks are too wide");
    if (has_one_huffman_scan && region->uses_own_huffman) replace_entropy_decoder(decoding);
    read_rows(decoding);
}

/* The state lives in the caller's frame, so that longjmp leaves it intact. */
static __attribute__((noinline)) int run_until_exit(RegionDecoding *decoding) {
    switch (setjmp(decoding->exit)) {
    case 0:
        run_decoder(decoding);
        return REGION_DONE;
    case REGION_NO_MEMORY:
        return REGION_NO_MEMORY;
    default:
        return REGION_DAMAGED;
    }
}

static int decode_jpeg_region(JpegRegion *region) {
    RegionDecoding decoding = {.region = region};
    int outcome = run_until_exit(&decoding);
    libjpeg.destroy_decompress(&decoding.decoder);
    if (decoding.scan) {
        free(decoding.scan->data);
        free(decoding.scan->interval_starts);
        free(decoding.scan);
    }
    return outcome;
}

static __attribute__((noinline)) int accepts_version(int version) {
    JpegRegion region;
    RegionDecoding decoding = {.region = &region};
    if (setjmp(decoding.exit)) return 0;
    create_decoder(&decoding, version);
    libjpeg.destroy_decompress(&decoding.decoder);
    return 1;
}

/* Looks for libjpeg-turbo in this shared library and in those that it depends on. Returns the interface, or 0. */
static int find_libjpeg(const char *path) {
    if (libjpeg.version || sizeof(void *) != 8) return libjpeg.version;
    void *library = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    if (!library) return 0;
#define FIND(name) (*(void **)&libjpeg.name = dlsym(library, "jpeg_" #name))
    int is_complete = FIND(std_error) && FIND(CreateDecompress) && FIND(mem_src) && FIND(read_header) &&
                      FIND(start_decompress) && FIND(crop_scanline) && FIND(skip_scanlines) && FIND(read_scanlines) &&
                      FIND(destroy_decompress);
#undef FIND
    compute_row_order();
    if (is_complete) libjpeg.version = accepts_version(62) ? 62 : accepts_version(80) ? 80 : 0;
    return libjpeg.version;
}
