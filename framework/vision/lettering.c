#include "vision/lettering.h"

#include <ctype.h>
#include <string.h>

#include <stb_easy_font.h>

/* ---------------------------------------------------------------- spelling */

/* Two characters for each code point from `first` on: an ASCII letter, and then the sign of its accent, a second letter
 * or a space. Of two accents, only the later is kept. */
static const struct {
    uint32_t first;
    const char *pairs;
} spellings[] = {
    {0xA0, "  "},
    {0xC0, "A`A'A^A~A:A%AEC,E`E'E^E:I`I'I^I:D=N~O`O'O^O~O:x O/U`U'U^U:Y'Thssa`a'a^a~a:a%aec,e`e'e^e:i`i'i^i:"
           "d=n~o`o'o^o~o:/ o/u`u'u^u:y'thy:A-a-A)a)A,a,C'c'C^c^C.c.C<c<D<d<D=d=E-e-E)e)E.e.E,e,E<e<G^g^G)g)"
           "G.g.G,g,H^h^H=h=I~i~I-i-I)i)I,i,I.i IJijJ^j^K,k,k L'l'L,l,L<l<L l L/l/N'n'N,n,N<n<n N,n,O-o-O)o)"
           "O*o*OEoeR'r'R,r,R<r<S's'S^s^S,s,S<s<T,t,T<t<T=t=U~u~U-u-U)u)U%u%U*u*U,u,W^w^Y^y^Y:Z'z'Z.z.Z<z<s "},
    {0x1A0, "O o "},
    {0x1AF, "U u "},
    {0x1CD, "A<a<I<i<O<o<U<u<U-u-U'u'U<u<U`u`"},
    {0x218, "S,s,T,t,"},
    /* Combining accents, which go on the letter before. */
    {0x300, " ` ' ^ ~ - - ) . : @ % * <"},
    {0x31B, "  "},
    {0x323, " ! ! ! , , ,"},
    {0x1E00, "A!a!B.b.B!b!B b C'c'D.d.D!d!D d D,d,D d E`e`E'e'E e E e E)e)F.f.G-g-H.h.H!h!H:h:H,h,H h I i I'i'"
             "K'k'K!k!K k L!l!L-l-L l L l M'm'M.m.M!m!N.n.N!n!N n N n O'o'O:o:O`o`O'o'P'p'P.p.R.r.R!r!R-r-R r "
             "S.s.S!s!S.s.S.s.S.s.T.t.T!t!T t T t U u U u U u U'u'U:u:V~v~V!v!W`w`W'w'W:w:W.w.W!w!X.x.X:x:Y.y."
             "Z^z^Z!z!Z z h t:w%y%a s.s s SSd A!a!A@a@A'a'A`a`A@a@A~a~A^a^A'a'A`a`A@a@A~a~A)a)E!e!E@e@E~e~E'e'"
             "E`e`E@e@E~e~E^e^I@i@I!i!O!o!O@o@O'o'O`o`O@o@O~o~O^o^O'o'O`o`O@o@O~o~O!o!U!u!U@u@U'u'U`u`U@u@U~u~"
             "U!u!Y`y`Y!y!Y@y@Y~y~"},
    {0x2010, "- - - - - - | _ ' ' , ' \" \" \" \" "},
};

typedef struct {
    char letter; /* 0 if the font lacks it */
    char accent; /* or a second letter */
    bool combines;
} spelling;

/* Moves past one character. */
static spelling spell(const char **text) {
    const unsigned char lead = (unsigned char)*(*text)++;
    if (lead < 0x80)
        return (spelling){(char)(lead >= ' ' && lead <= '~' ? lead : 0), ' '};
    uint32_t code = lead & (lead < 0xE0 ? 0x1F : 0x0F);
    for (; (**text & 0xC0) == 0x80; ++*text)
        code = code << 6 | (**text & 0x3F);
    const bool combines = code >= 0x300 && code < 0x370;
    for (int i = 0; lead < 0xF0 && i < CI_COUNT(spellings); i++)
        if (code - spellings[i].first < strlen(spellings[i].pairs) / 2) {
            const char *pair = spellings[i].pairs + 2 * (size_t)(code - spellings[i].first);
            return (spelling){pair[0], pair[1], combines};
        }
    return (spelling){combines ? ' ' : 0, ' ', combines};
}

bool ci_is_legible(const char *text) {
    int64_t balance = 0;
    while (*text)
        balance += spell(&text).letter ? 1 : -1;
    return balance >= 0;
}

/* ---------------------------------------------------------------- ink */

/* The font's capitals fill rows 2 to 8, and its small letters rows 4 to 8. */
enum { MARGIN = 2, SMALL_TOP = 4, ACCENT_WIDTH = 4, WIDEST_LETTERS = 20 };

static const struct {
    char sign;
    int top; /* or 0 for one that stands over its letter */
    const char *rows;
} accents[] = {
    {'`', 0, ".#....#."}, {'\'', 0, "..#..#.."}, {'^', 0, ".##.#..#"}, {'<', 0, "#..#.##."},
    {')', 0, "#..#####"}, {'~', 0, ".#.##.#."},  {':', 0, "....#..#"}, {'.', 0, ".....#.."},
    {'-', 0, "....####"}, {'%', 0, ".##..##."},  {'*', 0, ".#.#.#.#"}, {'@', 0, ".##...#."},
    {',', 9, "..#..##."}, {'!', 9, ".....#.."},  {'=', 4, "....####"}, {'/', 5, "..##.##."},
};

static void write_letter(ci_line *line, char letter) {
    struct {
        float x, y, z;
        uint32_t color;
    } quads[32][4];
    char text[] = {letter, 0};
    const int count = stb_easy_font_print((float)(MARGIN + line->width), MARGIN, text, NULL, quads, sizeof quads);
    for (int i = 0; i < count; i++)
        for (int y = (int)quads[i][0].y; y < ci_min((int)quads[i][2].y, CI_LINE_HEIGHT); y++)
            for (int x = (int)quads[i][0].x; x < (int)quads[i][2].x; x++)
                line->ink[y][x] = true;
    line->width += stb_easy_font_width(text);
}

/* Over the line's last letter, which starts at `start`. It takes the place of an i's dot. */
static void write_accent(ci_line *line, char sign, char letter, int start) {
    const int left = MARGIN + (start + line->width - 1 - ACCENT_WIDTH) / 2;
    const bool is_small = strchr("acegijmnopqrsuvwxyz", letter) != NULL;
    for (int i = 0; i < CI_COUNT(accents); i++) {
        if (accents[i].sign != sign)
            continue;
        if (is_small && !accents[i].top)
            memset(&line->ink[SMALL_TOP - 1][MARGIN + start], 0, (size_t)(line->width - start));
        const int top = accents[i].top ? accents[i].top : is_small;
        for (int at = 0; accents[i].rows[at]; at++)
            line->ink[top + at / ACCENT_WIDTH][left + at % ACCENT_WIDTH] |= accents[i].rows[at] == '#';
    }
}

void ci_line_write(ci_line *line, const char *text, int most) {
    char letter = 0;
    for (int start = 0; *text && most > 0 && MARGIN + line->width + WIDEST_LETTERS < CI_LINE_WIDTH;) {
        const spelling next = spell(&text);
        if (!next.combines) {
            start = line->width, most--;
            letter = (char)(next.letter ? next.letter : '?');
            write_letter(line, letter);
        }
        if (isalpha((unsigned char)next.accent))
            write_letter(line, next.accent);
        else if (letter)
            write_accent(line, next.accent, letter, start);
    }
}
