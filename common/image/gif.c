/* GIF through giflib. Of an animation it takes the first frame, and reads no further. */
#include <gif_lib.h>

#include "base/macros.h"
#include "image/codec.h"

static int read_bytes(GifFileType *gif, GifByteType *out, int n_wanted)
{
    image_file *rest = gif->UserData;
    size_t n_bytes = MIN((size_t)n_wanted, rest->length);
    memcpy(out, rest->bytes, n_bytes);
    *rest = (image_file){rest->bytes + n_bytes, rest->length - n_bytes};
    return (int)n_bytes;
}

static bool refuse(int status, error *err)
{
    const char *cause = GifErrorString(status);
    return FAIL(err, "%s", cause ? cause : "it is malformed");
}

static bool read_header(image_file file, image_header *out, error *err)
{
    int status = 0;
    GifFileType *gif = DGifOpen(&file, read_bytes, &status);
    if (!gif)
        return refuse(status, err);
    *out = (image_header){.width = gif->SWidth, .height = gif->SHeight};
    DGifCloseFile(gif, NULL);
    return (out->width && out->height) || FAIL(err, "it has no pixels");
}

static bool read_extension(GifFileType *gif, GraphicsControlBlock *control)
{
    int code;
    GifByteType *block;
    bool ok = DGifGetExtension(gif, &code, &block);
    if (ok && block && code == GRAPHICS_EXT_FUNC_CODE)
        DGifExtensionToGCB(block[0], block + 1, control);
    while (ok && block)
        ok = DGifGetExtensionNext(gif, &block);
    return ok;
}

/* Leaves transparent pixels as they are. */
static bool read_row(GifFileType *gif, const ColorMapObject *map, int transparent, uint8_t *rgba)
{
    GifPixelType indices[UINT16_MAX];
    if (!DGifGetLine(gif, indices, gif->Image.Width))
        return false;
    for (int x = 0; x < gif->Image.Width; x++, rgba += RGBA_CHANNELS) {
        GifColorType colour = indices[x] < map->ColorCount ? map->Colors[indices[x]] : (GifColorType){0};
        if (indices[x] != transparent)
            memcpy(rgba, (uint8_t[]){colour.Red, colour.Green, colour.Blue, UINT8_MAX}, RGBA_CHANNELS);
    }
    return true;
}

static bool read_first_frame(GifFileType *gif, uint8_t *rgba)
{
    static const struct {
        int first, step;
    } PASSES[] = {{0, 1}, {0, 8}, {4, 8}, {2, 4}, {1, 2}}; /* all but the first are those of interlacing */
    GraphicsControlBlock control = {.TransparentColor = NO_TRANSPARENT_COLOR};
    GifRecordType type = UNDEFINED_RECORD_TYPE;
    while (DGifGetRecordType(gif, &type) && type == EXTENSION_RECORD_TYPE && read_extension(gif, &control))
        ;
    if (type != IMAGE_DESC_RECORD_TYPE || !DGifGetImageDesc(gif))
        return false;
    const GifImageDesc *frame = &gif->Image;
    const ColorMapObject *map = frame->ColorMap ? frame->ColorMap : gif->SColorMap;
    if (!map || !frame->Width || frame->Left + frame->Width > gif->SWidth ||
        frame->Top + frame->Height > gif->SHeight)
        return false;
    for (size_t pass = frame->Interlace; pass < (frame->Interlace ? COUNT_OF(PASSES) : 1); pass++)
        for (int y = PASSES[pass].first; y < frame->Height; y += PASSES[pass].step)
            if (!read_row(gif, map, control.TransparentColor,
                          rgba + ((size_t)(frame->Top + y) * gif->SWidth + frame->Left) * RGBA_CHANNELS))
                return false;
    return true;
}

static bool decode(image_file file, const image_header *header, uint8_t *rgba, error *err)
{
    (void)header;
    GifFileType *gif = DGifOpen(&file, read_bytes, NULL);
    CHECK(gif);
    bool ok = read_first_frame(gif, rgba) || refuse(gif->Error, err);
    DGifCloseFile(gif, NULL);
    return ok;
}

const image_codec GIF_CODEC = {.read_header = read_header, .decode = decode, .with_alpha = true};
