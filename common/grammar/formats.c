/* Each pattern gives only strings of its format, and the usual ones among them. */
#include "base/macros.h"
#include "grammar/regex.h"

#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define BY_FOUR "(0[48]|[2468][048]|[13579][26])"
#define LEAP_DAY "(\\d\\d" BY_FOUR "|" BY_FOUR "00)-02-29"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|" LEAP_DAY ")"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" CLOCK ")"
#define SECONDS "\\d{1,4}S"
#define MINUTES "\\d{1,4}M(" SECONDS ")?"
#define SPAN "T(\\d{1,4}H(" MINUTES ")?|" MINUTES "|" SECONDS ")"
#define HEX "[0-9a-fA-F]"
#define UUID(version, variant) HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define LABEL "[a-zA-Z0-9]{1,20}(-[a-zA-Z0-9]{1,12}){0,2}"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define GROUP HEX "{1,4}"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define IPV6 "(" GROUP "(:" GROUP "){7}|(" GROUP "(:" GROUP "){0,3})?::(" GROUP "(:" GROUP "){0,2})?)"
#define URI_CHAR(more) "([\\w.~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define AUTHORITY "//(" URI_CHAR(":") "*@)?(" URI_CHAR("") "*|\\[" IPV6 "\\])(:\\d*)?"
#define URI_PATH(first)                                                                                      \
    "(" AUTHORITY "(/" URI_CHAR(":@/") "*)?|/?(" URI_CHAR(first) "+(/" URI_CHAR(":@/") "*)?)?)"
#define URI_TAIL "(\\?" URI_CHAR(":@/?") "*)?(#" URI_CHAR(":@/?") "*)?"
#define URI "[a-zA-Z][a-zA-Z0-9+.-]{0,31}:" URI_PATH(":@") URI_TAIL
#define URI_REFERENCE URI "|" URI_PATH("@") URI_TAIL
#define EMAIL "[\\w+-]{1,24}(\\.[\\w+-]{1,18}){0,2}@(" LABEL "\\.){1,3}[a-zA-Z]{2,12}"
#define HOSTNAME LABEL "(\\." LABEL "){0,4}"
#define POINTER "(/([^/~]|~[01])*)*"
#define REGEX_ATOM "([^\\\\^$*+?()\\[\\]{}|]|\\\\[dwsDWS./-]|\\[\\^?(a-z|A-Z|0-9|[\\w .@])+-?\\])"
#define REGEX_COUNT "([*+?]|\\{(\\d,?|\\d,[1-9]\\d)\\})?"
#define REGEX "\\^?((" REGEX_ATOM "|\\((" REGEX_ATOM REGEX_COUNT "|\\|)+\\))" REGEX_COUNT "|\\|)*\\$?"
#define VARIABLE "\\w+(:[1-9]\\d{0,2}|\\*)?"

static const struct {
    const char *name, *pattern;
} FORMATS[] = {
    {"date", DATE},
    {"time", TIME},
    {"date-time", DATE "T" TIME},
    {"duration", "P(\\d{1,4}W|\\d{1,4}D(" SPAN ")?|" SPAN ")"},
    {"uuid", UUID(HEX, HEX)},
    {"uuid4", UUID("4", "[89abAB]")},
    {"email", EMAIL},
    {"idn-email", EMAIL},
    {"hostname", HOSTNAME},
    {"idn-hostname", HOSTNAME},
    {"ipv4", IPV4},
    {"ipv6", IPV6},
    {"uri", URI},
    {"iri", URI},
    {"uri-reference", URI_REFERENCE},
    {"iri-reference", URI_REFERENCE},
    {"uri-template", "([\\w.~!$&()*+,;=:@/?#-]|%" HEX HEX "|\\{[+#./;?&]?" VARIABLE "(," VARIABLE ")*\\})*"},
    {"regex", REGEX},
    {"json-pointer", POINTER},
    {"relative-json-pointer", "(0|[1-9]\\d*)(#|" POINTER ")"},
};

term regex_of_format(grammar_builder *b, const char *format)
{
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++) {
        const char *pattern = FORMATS[i].pattern;
        if (strcmp(format, FORMATS[i].name) != 0)
            continue;
        term known = builder_recall(b, MEMO_PATTERN, (uintptr_t)pattern, 0);
        return known != NODE_UNSEEN
                   ? known
                   : builder_remember(b, MEMO_PATTERN, (uintptr_t)pattern, 0,
                                      regex_parse(b, (text_span){pattern, strlen(pattern)}, "format"));
    }
    return TERM_ANYTHING;
}
