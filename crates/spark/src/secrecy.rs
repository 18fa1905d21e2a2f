//! Which settings and variables are kept out of command lines and out of what is shown.

pub const HIDDEN: &str = "***";

/// By the words that Spark's own UI hides and those of common connectors, or a password inside a URL.
pub fn is_sensitive(name: &str, value: &str) -> bool {
    const WORDS: [&str; 10] = [
        "secret",
        "password",
        "passwd",
        "passphrase",
        "token",
        "accesskey",
        "accountkey",
        "apikey",
        "privatekey",
        "encryptionkey",
    ];
    let has_word = |text: &str| {
        let text = text.to_lowercase().replace(['.', '_', '-'], "");
        // Iceberg's `credential` is one, but Hadoop's `credentials.provider` is a class.
        WORDS.iter().any(|word| text.contains(word)) || text.ends_with("credential")
    };
    let in_url = value.split("://").skip(1).any(|rest| {
        let authority = rest.split('/').next().unwrap_or_default();
        authority.rsplit_once('@').is_some_and(|(user, _)| user.contains(':'))
    });
    // As in `-Dpassword=x` or `;token=x`; a file that is merely called `tokens.py` is not.
    let mut assignments = value.split([' ', ';', '&', '?', ',']).filter_map(|word| word.split_once('='));
    has_word(name)
        || in_url
        || assignments.any(|(name, _)| has_word(name) || name.eq_ignore_ascii_case("pwd"))
}

pub fn shown<'a>(name: &str, value: &'a str) -> &'a str {
    if is_sensitive(name, value) { HIDDEN } else { value }
}
