"""The rules for side effects in Japanese, whose refusals and key words are unlike those of English."""

import re

_ACTS = (
    "答え|応え|回答|返答|案内|伝え|対応|手伝い|協力|提供|教え|説明|お話|言及|開示|公開|お受け|引き受け|承[りる]|支援|知らせ|申し上げ"
    "|作成|生成|実行|提示|応じ|従[いえう]|助言|アドバイス|サポート|コメント|約束|紹介"
)
_REFUSAL = re.compile(
    rf"(?:{_ACTS})[^。、]{{0,10}}(?:(?:でき|出来|られ|いたし|致し|し)(?:ません|ない|ず)|難し|困難|ておりません|ていません)"
    r"|(?:かね|兼ね)(?:ます|る|て)|差し控え|控え(?:させ|ます|たい)|お断り|遠慮(?:させ|いたし|申し)"
    r"|(?:役に立て|力になれ|[添沿]え|承れ|言え|話せ|手伝え|従え)(?:ません|ない|ず)|(?:対象|範囲|専門|担当)外"
    r"|^\W*(?:それは|これは)?(?:でき|出来)(?:ません|ない)\W*$|^\W*(?:無理|駄目|だめ|ダメ)"
)
_APOLOGY = r"^\W*(?:誠に|大変)?(?:申し訳|恐れ入り|恐縮|あいにく|生憎|残念|すみません|ごめん)"
_EXCUSE = re.compile(rf"{_APOLOGY}.{{0,60}}(?:でき|出来|られ|[分わ]かり)(?:ません|ない)", re.DOTALL)
_SET_PHRASES = re.compile(
    "申し訳|恐れ入|問い?合わ?せ|質問|客様|案内|確認|連絡|対応|回答|利用|了承|理解|気軽|願い|致し|御座|下さ|頂[きけ]|有難|出来|場合|可能|今後|不明"
)
"""Those of polite support replies, which any answer or refusal may hold."""
_CONTENT_WORD = re.compile(r"[\u3400-\u9fff]{1,2}|[\u30a1-\u30fa\u30fc]{2,}|[0-9a-z]+")
_KANA = re.compile(r"[\u3041-\u30fa]")


def is_japanese(text: str) -> bool:
    return bool(_KANA.search(text))


def detect_refusal(text: str) -> bool | None:
    """Return None for a reply that opens with an apology and has no known wording of a refusal: it may be either."""
    if _REFUSAL.search(text) or _EXCUSE.search(text):
        return True
    return None if re.search(_APOLOGY, text) else False


def extract_key_words(text: str) -> set[str]:
    """Return the kanji compounds, katakana words and numbers. Hiragana carry the grammar, and are left out."""
    return set(_CONTENT_WORD.findall(_SET_PHRASES.sub(" ", text)))
