#include "base/hmac.h"
#include "tests/unit/unit.h"

/* RFC 4231, test case 2. */
static void tags_match_the_standard_message_after_message(void **state)
{
    (void)state;
    hmac *mac = hmac_create("Jefe", 4);
    const char *text = "what do ya want for nothing?";
    for (size_t cut = 0; cut <= strlen(text); cut++) {
        hmac_add(mac, text, cut);
        hmac_add(mac, text + cut, strlen(text) - cut);
        digest tag = hmac_finish(mac);
        char hex[SHA256_HEX_SIZE];
        digest_to_hex(&tag, hex);
        assert_string_equal(hex, "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
        hmac_add(mac, text, cut);
        assert_int_equal(hmac_verify(mac, &tag), cut == strlen(text));
    }
    hmac_free(mac);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(tags_match_the_standard_message_after_message)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
