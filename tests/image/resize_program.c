/* Runs resize.h without Python. It reads jobs, each of 12 integers and the pixels, and writes the results. */
#include <stdio.h>

#include "resize.h"

int main(void) {
    struct {
        ResizeAxis vertical, horizontal;
        int channels, filter;
    } job;
    fputc(best_resize_kernel(), stdout);
    while (fread(&job, sizeof job, 1, stdin) == 1) {
        int top, bottom, left, right;
        axis_span(&job.vertical, job.filter, &top, &bottom);
        axis_span(&job.horizontal, job.filter, &left, &right);
        size_t row_size = (size_t)job.horizontal.source_size * job.channels;
        size_t result_size = (size_t)job.vertical.count * job.horizontal.count * job.channels;
        uint8_t *pixels = malloc(row_size * job.vertical.source_size);
        uint8_t *result = malloc(result_size);
        if (fread(pixels, row_size * job.vertical.source_size, 1, stdin) != 1) return 1;
        const uint8_t *first = pixels + top * row_size + left * job.channels;
        ResizeSource source = {first, bottom - top, right - left, job.channels, row_size, job.channels, 1};
        if (!resize_image(&source, &job.vertical, &job.horizontal, job.filter, best_resize_kernel(), result)) return 1;
        fwrite(result, result_size, 1, stdout);
        free(pixels);
        free(result);
    }
    return 0;
}
