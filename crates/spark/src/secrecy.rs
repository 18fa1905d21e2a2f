//! Which settings and variables are kept out of command lines and out of what is shown.

pub const HIDDEN: &str = "***";

/// By the words that Spark's own UI hides, or a password inside a URL.
pub fn is_sensitive(name: &str, value: &str) -> bool {
    const WORDS: [&str; 7] =
        ["secret", "password", "token", "accesskey", "access.key", "access_key", "account.key"];
    let has_word = |text: &str| WORDS.iter().any(|word| text.to_lowercase().contains(word));
    let in_url = value.split("://").skip(1).any(|rest| {
        let authority = rest.split('/').next().unwrap_or_default();
        authority.rsplit_once('@').is_some_and(|(user, _)| user.contains(':'))
    });
    // As in `-Dpassword=x` or `;token=x`; a file that is merely called `tokens.py` is not.
    let mut assignments = value.split([' ', ';', '&', '?', ',']).filter_map(|word| word.split_once('='));
    has_word(name) || in_url || assignments.any(|(name, _)| has_word(name))
}

pub fn shown<'a>(name: &str, value: &'a str) -> &'a str {
    if is_sensitive(name, value) { HIDDEN } else { value }
}
