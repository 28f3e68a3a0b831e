/* Walks the markers of a JPEG file from its start to its end, without decoding anything. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum {
    MARKER_TEMPORARY = 0x01,
    MARKER_FIRST_FRAME = 0xC0,
    MARKER_HUFFMAN_TABLES = 0xC4,
    MARKER_RESERVED = 0xC8,
    MARKER_ARITHMETIC_TABLES = 0xCC,
    MARKER_LAST_FRAME = 0xCF,
    MARKER_FIRST_RESTART = 0xD0,
    MARKER_LAST_RESTART = 0xD7,
    MARKER_IMAGE_START = 0xD8,
    MARKER_IMAGE_END = 0xD9,
    MARKER_SCAN = 0xDA,
    MARKER_APP1 = 0xE1,
};

typedef struct {
    int frame_marker; /* 0 if the file has no frame header */
    int precision, height, width, components;
    int scans;
    int has_end;
    int has_metadata; /* an APP1 segment, where EXIF and XMP data may give an orientation */
    size_t header_size; /* up to the coded data of the first scan */
} JpegOutline;

static int is_restart_marker(int marker) { return marker >= MARKER_FIRST_RESTART && marker <= MARKER_LAST_RESTART; }

static int is_frame_marker(int marker) {
    if (marker == MARKER_HUFFMAN_TABLES || marker == MARKER_RESERVED || marker == MARKER_ARITHMETIC_TABLES) return 0;
    return marker >= MARKER_FIRST_FRAME && marker <= MARKER_LAST_FRAME;
}

/* Coded data has no length. In it, a zero follows each byte 0xFF that does not begin a marker. */
static JpegOutline outline_jpeg(const uint8_t *data, size_t size) {
    JpegOutline outline = {0};
    const uint8_t *end = data + size;
    const uint8_t *at = data;
    while ((at = memchr(at, 0xFF, end - at)) && ++at < end) {
        int marker = *at;
        int stands_alone = marker == MARKER_TEMPORARY || marker == MARKER_IMAGE_START || is_restart_marker(marker);
        if (marker == 0 || marker == 0xFF || stands_alone) continue;
        if (marker == MARKER_IMAGE_END) {
            outline.has_end = 1;
            break;
        }
        if (end - ++at < 2) break;
        ptrdiff_t length = at[0] << 8 | at[1];
        if (length > end - at) break;
        if (is_frame_marker(marker) && !outline.frame_marker && length >= 8) {
            outline.frame_marker = marker;
            outline.precision = at[2];
            outline.height = at[3] << 8 | at[4];
            outline.width = at[5] << 8 | at[6];
            outline.components = at[7];
        }
        at += length;
        if (marker == MARKER_APP1 && !outline.scans) outline.has_metadata = 1;
        if (marker == MARKER_SCAN && outline.scans++ == 0) outline.header_size = at - data;
    }
    return outline;
}
