/* The binary interface of libjpeg-turbo's decoder, as far as we use it.
 *
 * We call the copy of the library that Pillow has loaded. So the build needs no headers, and the pixels are Pillow's.
 * The library exists in two interfaces: 62 (Pillow's wheels, Debian, Fedora) and 80 (Ubuntu, conda-forge). It refuses
 * a caller whose version or size of the decoder differs from its own. tests/image/test_native_builds.py compares every
 * offset below with the library's headers. Members that we do not use are only counted.
 */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { LIBJPEG_GREY = 1, LIBJPEG_RGB = 2, LIBJPEG_CMYK = 4 };
#define LIBJPEG_MESSAGE_SIZE 200
#define LIBJPEG_MAX_BLOCKS 10 /* in one MCU */

typedef struct {
    void (*error_exit)(void *decoder);
    void (*emit_message)(void *decoder, int level);
    void *unused_output;
    void (*format_message)(void *decoder, char *text);
    uint64_t unused_rest[17];
} LibjpegErrors;

typedef struct {
    const uint8_t *next_input_byte;
} LibjpegSource;

typedef struct {
    uint8_t bits[17];    /* how many codes there are of each length */
    uint8_t huffval[256]; /* their symbols, shortest code first */
} LibjpegHuffmanTable;

typedef struct {
    int unused[5];
    int dc_tbl_no, ac_tbl_no;
} LibjpegComponent;

/* The start of the library's entropy decoder. It is declared in jpegint.h, which is not a public header. */
typedef struct {
    void *unused_start;
    int (*decode_mcu)(void *decoder, int16_t **blocks);
} LibjpegEntropy;

/* The members at the start of the decoder, which both interfaces share. */
typedef struct {
    LibjpegErrors *err;
    void *unused_managers[2];
    void *client_data;
    int unused_state[2];
    LibjpegSource *src;
    unsigned image_width, image_height;
    int num_components;
    int unused_colour_space;
    int out_color_space;
    unsigned scale_num, scale_denom;
    double unused_gamma;
    int unused_options[12];
    unsigned output_width, output_height;
    int unused_components;
    int output_components;
    int unused_output[2];
    void *unused_colour_map;
    unsigned output_scanline;
    int unused_progress[4];
    void *unused_tables[5];
    LibjpegHuffmanTable *dc_huff_tbl_ptrs[4], *ac_huff_tbl_ptrs[4];
    int unused_precision;
    void *unused_component_list;
} LibjpegCommon;

/* Interface 80 has more members in three places. */
#define LIBJPEG_DECODER(more_flags, more_sizes, more_scan) \
    struct {                                               \
        LibjpegCommon common;                              \
        int unused_flags[more_flags];                      \
        int progressive_mode, arith_code;                  \
        uint8_t unused_arithmetic[48];                     \
        unsigned restart_interval;                         \
        int unused_markers[6];                             \
        void *unused_marker_list;                          \
        int max_h_samp_factor;                             \
        int unused_sizes[3 + more_sizes];                  \
        void *unused_limits;                               \
        int comps_in_scan;                                 \
        LibjpegComponent *cur_comp_info[4];                \
        unsigned MCUs_per_row, MCU_rows_in_scan;           \
        int blocks_in_MCU;                                 \
        int MCU_membership[LIBJPEG_MAX_BLOCKS];            \
        int unused_scan[5 + more_scan];                    \
        void *unused_earlier_modules[6];                   \
        LibjpegEntropy *entropy;                           \
        void *unused_later_modules[4];                     \
    }

typedef union {
    LibjpegCommon common;
    LIBJPEG_DECODER(0, 0, 0) v62;
    LIBJPEG_DECODER(1, 1, 4) v80;
} LibjpegDecoder;

/* The library's functions, whose names begin with `jpeg_`. */
typedef struct {
    int version; /* 62 or 80, or 0 before the library has been found */
    LibjpegErrors *(*std_error)(LibjpegErrors *errors);
    void (*CreateDecompress)(LibjpegDecoder *decoder, int version, size_t size);
    void (*mem_src)(LibjpegDecoder *decoder, const uint8_t *data, unsigned long size);
    int (*read_header)(LibjpegDecoder *decoder, int needs_image);
    int (*start_decompress)(LibjpegDecoder *decoder);
    void (*crop_scanline)(LibjpegDecoder *decoder, unsigned *left, unsigned *width);
    unsigned (*skip_scanlines)(LibjpegDecoder *decoder, unsigned count);
    unsigned (*read_scanlines)(LibjpegDecoder *decoder, uint8_t **rows, unsigned count);
    void (*destroy_decompress)(LibjpegDecoder *decoder);
} Libjpeg;
