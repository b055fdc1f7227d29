/* WebP through libwebp. Of an animation it takes the first frame. */
#include <webp/decode.h>
#include <webp/demux.h>

#include "image/codec.h"

static WebPDemuxer *open_file(image_file file, error *err)
{
    WebPDemuxer *webp = WebPDemux(&(WebPData){file.bytes, file.length});
    if (!webp)
        error_set(err, "it is cut short or malformed");
    return webp;
}

static bool read_header(image_file file, image_header *out, error *err)
{
    WebPDemuxer *webp = open_file(file, err);
    if (!webp)
        return false;
    *out = (image_header){.width = WebPDemuxGetI(webp, WEBP_FF_CANVAS_WIDTH),
                          .height = WebPDemuxGetI(webp, WEBP_FF_CANVAS_HEIGHT)};
    WebPChunkIterator exif;
    if (WebPDemuxGetChunk(webp, "EXIF", 1, &exif))
        out->exif = (image_file){exif.chunk.bytes, exif.chunk.size};
    WebPDemuxReleaseChunkIterator(&exif);
    WebPDemuxDelete(webp);
    return true;
}

static bool decode(image_file file, const image_header *header, uint8_t *rgba, error *err)
{
    WebPDemuxer *webp = open_file(file, err);
    if (!webp)
        return false;
    WebPIterator frame;
    bool ok = WebPDemuxGetFrame(webp, 1, &frame);
    if (ok) {
        /* The demuxer has checked that the frame lies within the canvas. */
        size_t row_bytes = (size_t)header->width * RGBA_CHANNELS;
        size_t offset = frame.y_offset * row_bytes + (size_t)frame.x_offset * RGBA_CHANNELS;
        ok = WebPDecodeRGBAInto(frame.fragment.bytes, frame.fragment.size, rgba + offset,
                                header->height * row_bytes - offset, (int)row_bytes);
    }
    WebPDemuxReleaseIterator(&frame);
    WebPDemuxDelete(webp);
    return ok || FAIL(err, "its pixels are damaged");
}

const image_codec WEBP_CODEC = {.read_header = read_header, .decode = decode, .with_alpha = true};
