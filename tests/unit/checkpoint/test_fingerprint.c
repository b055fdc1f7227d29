#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/random.h"
#include "checkpoint/fingerprint.h"
#include "tests/unit/scratch.h"

enum { HEADER_BYTES = 1 << 16, N_TENSORS = 512, EXPERT_BYTES = 14 << 20 };

/* A sparse file of equal tensors, all zeros. Returns its descriptor. */
static int write_checkpoint(const char *folder, size_t tensor_bytes)
{
    buf header = {0};
    buf_append(&header, &(uint64_t){HEADER_BYTES - sizeof(uint64_t)}, sizeof(uint64_t));
    for (size_t i = 0; i < N_TENSORS; i++)
        buf_format(&header, "%c\"%zu\":{\"dtype\":\"F8_E4M3\",\"shape\":[%zu],\"data_offsets\":[%zu,%zu]}",
                   i ? ',' : '{', i, tensor_bytes, i * tensor_bytes, (i + 1) * tensor_bytes);
    buf_format(&header, "%-*s", (int)(HEADER_BYTES - header.length), "}");
    scratch_write(folder, "model.safetensors", header.data, header.length);
    buf_free(&header);
    scratch_write_requoted(folder, "config.json", "{}");
    char *path = xformat("%s/model.safetensors", folder);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    free(path);
    assert_int_equal(ftruncate(fd, (off_t)(HEADER_BYTES + N_TENSORS * tensor_bytes)), 0);
    return fd;
}

static void fill(int fd, size_t first, size_t count, int byte)
{
    char *bytes = memset(xmalloc(count), byte, count);
    assert_int_equal(pwrite(fd, bytes, count, (off_t)(HEADER_BYTES + first)), count);
    free(bytes);
}

static weights_name name_of(const char *folder, bool random)
{
    error err;
    weights_name name;
    safetensors *files = random ? NULL : safetensors_open(folder, &err);
    assert_ok((random || files) && fingerprint_weights(folder, NULL, files, &name, &err), err);
    safetensors_close(files);
    return name;
}

static void assert_change_shows(const char *folder, int fd, size_t first, size_t count)
{
    weights_name before = name_of(folder, false);
    fill(fd, first, count, 1);
    assert_string_not_equal(name_of(folder, false).text, before.text);
    fill(fd, first, count, 0);
}

static void any_byte_of_a_small_checkpoint_counts(void **state)
{
    const size_t tensor_bytes = 9001;
    int fd = write_checkpoint(*state, tensor_bytes);
    for (uint64_t i = 0, random = 1; i < 12; i++)
        assert_change_shows(*state, fd, random_below(&random, N_TENSORS * tensor_bytes), 1);
    close(fd);
}

static void a_part_of_any_one_tensor_of_a_large_checkpoint_counts(void **state)
{
    int fd = write_checkpoint(*state, EXPERT_BYTES);
    for (uint64_t i = 0, random = 1; i < 3; i++) {
        size_t index = random_below(&random, N_TENSORS), eighth = random_below(&random, 8);
        assert_change_shows(*state, fd, index * EXPERT_BYTES + eighth * (EXPERT_BYTES / 8), EXPERT_BYTES / 8);
    }
    close(fd);
}

static void little_of_a_large_checkpoint_is_read(void **state)
{
    int fd = write_checkpoint(*state, EXPERT_BYTES);
    name_of(*state, false);
    size_t size = (size_t)N_TENSORS * EXPERT_BYTES, n_pages = size / sysconf(_SC_PAGESIZE), n_read = 0;
    void *file = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
    unsigned char *resident = xmalloc(n_pages);
    assert_int_equal(mincore(file, size, resident), 0);
    for (size_t i = 0; i < n_pages; i++)
        n_read += resident[i] & 1;
    /* Two pages for each of some 8,192 samples, and the readahead after the header. */
    assert_in_range(n_read, 0, 3 * 8192);
    free(resident);
    munmap(file, size);
    close(fd);
}

static void the_settings_count_but_not_their_spelling(void **state)
{
    close(write_checkpoint(*state, 1));
    for (int random = 0; random < 2; random++) {
        scratch_write_requoted(*state, "config.json", "{'rope_theta': 1e4, 'vocab_size': 8}");
        weights_name name = name_of(*state, random);
        assert_string_not_equal(name_of(*state, !random).text, name.text);
        scratch_write_requoted(*state, "config.json",
                               "{\r\n 'vocab_size': 8,\r\n 'rope_theta': 10000.0\r\n}");
        assert_string_equal(name_of(*state, random).text, name.text);
        scratch_write_requoted(*state, "config.json", "{'rope_theta': 5e3, 'vocab_size': 8}");
        assert_string_not_equal(name_of(*state, random).text, name.text);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(any_byte_of_a_small_checkpoint_counts),
        scratch_test(a_part_of_any_one_tensor_of_a_large_checkpoint_counts),
        scratch_test(little_of_a_large_checkpoint_is_read),
        scratch_test(the_settings_count_but_not_their_spelling),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
