#include "router/image_intake.h"

#include "base/clock.h"
#include "base/quota.h"
#include "router/api/data_url.h"
#include "router/fetch/fetcher.h"
#include "router/offload.h"

/* Decoding this many pixels counts as a byte of input, which leaves pictures of over four million pixels, and
 * the memory that they take on the way, to two threads. */
enum { PIXELS_PER_BYTE = 4 };

struct image_intake {
    const options *options;
    const served_model *model;
    budget memory;
    quota pixels;     /* the tenants' parts of that */
    offload *threads; /* not the router's own, so that text never waits for images */
    host_list *hosts;
    fetcher *fetcher; /* NULL without hosts */
};

/* It takes one step at a time, so a request with many images takes turns with the others. */
struct image_job {
    image_intake *intake;
    image_order order;
    chat_images *images;
    size_t index; /* of the image that is being fetched or prepared */
    fetch fetch;
    size_t file_bytes, pixel_bytes; /* taken from the budget */
    size_t quota_bytes;
    bool ok;
    atomic_bool cancelled;
};

image_intake *image_intake_create(struct event_base *base, const options *o, const served_model *m,
                                  error *err)
{
    host_list *hosts = NULL;
    if (o->image_hosts && !(hosts = host_list_parse(o->image_hosts, err))) {
        error_prefix(err, "--image-hosts");
        return NULL;
    }
    image_intake *intake = xmalloc(sizeof *intake);
    *intake = (image_intake){.options = o,
                             .model = m,
                             .memory.limit_bytes = (size_t)o->image_memory_mib << 20,
                             .pixels.limit = (size_t)o->image_memory_mib << 20,
                             .threads = m->config.vision.n_layers ? offload_create(base) : NULL,
                             .hosts = hosts};
    if (hosts)
        intake->fetcher = fetcher_create(base, hosts, &intake->memory);
    return intake;
}

void image_intake_free(image_intake *intake)
{
    if (!intake)
        return;
    fetcher_free(intake->fetcher);
    offload_free(intake->threads);
    host_list_free(intake->hosts);
    quota_free(&intake->pixels);
    free(intake);
}

static bool goes_on(const image_job *job)
{
    return job->ok && !job->cancelled;
}

static void conclude(image_job *job)
{
    budget_return(&job->intake->memory, &job->file_bytes);
    job->order.done(job->order.context, goes_on(job));
}

static bool refuse_for_memory(const image_job *job)
{
    return API_FAIL(
        job->order.err, 503, "overloaded", "",
        "the images of open requests have filled the router's --image-memory-mib, or this key's part of it");
}

static void prepare(void *context)
{
    image_job *job = context;
    job->ok =
        !job->cancelled && images_prepare(job->intake->model, job->images, job->index++, job->order.err);
}

static void prepare_next(void *context)
{
    image_job *job = context;
    if (goes_on(job) && job->index < job->images->sources.count)
        offload_run(job->intake->threads, job->order.tenant,
                    job->images->sources.items[job->index].n_stored_pixels / PIXELS_PER_BYTE, prepare,
                    prepare_next, job);
    else
        conclude(job);
}

static void place(void *context)
{
    image_job *job = context;
    const image_order *o = &job->order;
    job->ok = !job->cancelled &&
              api_endpoint_place_images(o->endpoint, job->intake->model, o->max_context, o->reading, o->err);
}

static bool take_memory(image_job *job)
{
    image_intake *intake = job->intake;
    size_t n_bytes = images_pixel_bytes(intake->model, job->images);
    return (quota_hold(&intake->pixels, job->order.tenant, &job->quota_bytes, n_bytes) &&
            budget_take(&intake->memory, n_bytes, &job->pixel_bytes)) ||
           refuse_for_memory(job);
}

/* No pixel is decoded for a prompt that is too long. */
static void after_placing(void *context)
{
    image_job *job = context;
    const image_order *o = &job->order;
    if (!goes_on(job) || !o->reading->request) {
        conclude(job);
        return;
    }
    job->ok = api_request_has_room(o->reading->request, o->max_context, o->err) && take_memory(job);
    job->index = 0;
    prepare_next(job);
}

static void start_placing(image_job *job)
{
    size_t n_bytes = 0;
    for (size_t i = 0; i < job->images->sources.count; i++)
        n_bytes +=
            json_string_length(job->images->sources.items[i].url) + job->images->sources.items[i].file.length;
    offload_run(job->intake->threads, job->order.tenant, n_bytes, place, after_placing, job);
}

static void fetch_next(image_job *job)
{
    for (; job->index < job->images->sources.count; job->index++) {
        image_source *source = &job->images->sources.items[job->index];
        if (is_data_url(json_string_value(source->url)))
            continue;
        job->fetch.url = json_string_value(source->url);
        job->fetch.file = &source->file;
        fetcher_start(job->intake->fetcher, &job->fetch);
        return;
    }
    start_placing(job);
}

static void after_fetching(void *context)
{
    image_job *job = context;
    const image_source *source = &job->images->sources.items[job->index++];
    if (job->fetch.outcome == FETCH_NO_MEMORY)
        job->ok = refuse_for_memory(job);
    else if (job->fetch.outcome == FETCH_FAILED)
        job->ok = image_source_refuse(source, &job->fetch.why, job->order.err);
    if (goes_on(job))
        fetch_next(job);
    else
        conclude(job);
}

static bool check_url(const image_intake *intake, const json_t *url, error *why)
{
    enum { MAX_URL_BYTES = 8192 };
    if (is_data_url(json_string_value(url)))
        return true;
    if (!intake->hosts)
        return FAIL(why, "this server has no --image-hosts to fetch from, so send the file itself, as in "
                         "data:image/png;base64,DATA");
    if (json_string_length(url) > MAX_URL_BYTES)
        return FAIL(why, "its URL is no data URL, and is longer than %d bytes", MAX_URL_BYTES);
    CURLU *admitted = host_list_admit(intake->hosts, json_string_value(url), why);
    curl_url_cleanup(admitted);
    return admitted;
}

image_job *image_job_start(image_intake *intake, const image_order *order)
{
    chat_images *images = &api_reading_prompt(order->reading)->images;
    for (size_t i = 0; i < images->sources.count; i++) {
        error why;
        if (!check_url(intake, images->sources.items[i].url, &why)) {
            image_source_refuse(&images->sources.items[i], &why, order->err);
            return NULL;
        }
    }
    image_job *job = xmalloc(sizeof *job);
    *job = (image_job){.intake = intake,
                       .order = *order,
                       .images = images,
                       .fetch = {.room_bytes = (size_t)intake->options->max_body_mib << 20,
                                 .deadline_ms = clock_ms() + intake->options->image_timeout_s * 1000L,
                                 .held_bytes = &job->file_bytes,
                                 .done = after_fetching,
                                 .context = job},
                       .ok = true};
    fetch_next(job);
    return job;
}

bool image_job_cancel(image_job *job)
{
    job->cancelled = true;
    if (offload_cancel(job->intake->threads, job)) {
        budget_return(&job->intake->memory, &job->file_bytes);
        return true;
    }
    if (job->intake->fetcher)
        fetcher_cancel(job->intake->fetcher, &job->fetch);
    return false;
}

void image_job_free(image_job *job)
{
    if (!job)
        return;
    budget_return(&job->intake->memory, &job->pixel_bytes);
    quota_hold(&job->intake->pixels, job->order.tenant, &job->quota_bytes, 0);
    free(job);
}
