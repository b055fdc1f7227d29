#include "router/fetch/hosts.h"

#include "base/macros.h"
#include "tests/unit/unit.h"

static void only_listed_hosts_and_ports_are_admitted(void **state)
{
    (void)state;
    static const struct {
        const char *url;
        bool admitted;
    } CASES[] = {
        {"https://img.example/a.png?sign=1", true},
        {"HTTPS://IMG.example:443/a b.png", true},
        {"https://a.b.cdn.example/", true},
        {"https://other.example:8443/", true},
        {"https://other.example/", false},
        {"https://img.example:8443/", false},
        {"https://sub.img.example/", false},
        {"https://cdn.example/", false},
        {"https://notcdn.example/", false},
        {"https://unlisted.example\xef\xbc\x8f.cdn.example/",
         false}, /* a wide slash, which IDNA makes a slash */
        {"https://img.example.test/", false},
        {"https://img.example@unlisted.example/", false},
        {"https://user@img.example/", false},
        {"https://unlisted.example/#.cdn.example", false},
        {"https://unlisted.example\\.cdn.example/", false},
        {"http://img.example/", false},
        {"file:///a.png", false},
        {"img.example/a.png", false},
    };
    error err;
    host_list *list = host_list_parse("img.example, *.cdn.example,other.example:8443", &err);
    assert_ok(list, err);
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        CURLU *url = host_list_admit(list, CASES[i].url, &err);
        if ((url != NULL) != CASES[i].admitted)
            fail_msg("%s is %s", CASES[i].url, url ? "admitted" : err.message);
        curl_url_cleanup(url);
    }
    host_list_free(list);
}

static void an_entry_that_is_no_host_is_named(void **state)
{
    (void)state;
    static const char *const ENTRIES[] = {"*", "*.", "https://img.example", "img.example/path",
                                          "img.example:x"};
    for (size_t i = 0; i < COUNT_OF(ENTRIES); i++) {
        error err;
        assert_null(host_list_parse(ENTRIES[i], &err));
        assert_contains(err.message, ENTRIES[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_listed_hosts_and_ports_are_admitted),
        cmocka_unit_test(an_entry_that_is_no_host_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
