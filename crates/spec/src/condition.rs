//! A step's `if`: comparisons, joined by `and`, `or` and `not`. A value is only ever compared, never parsed as more of it.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::VecDeque;

use crate::problem::quoted;
use crate::{Invalid, limits, suggest};

const STATES: [&str; 4] = ["succeeded", "failed", "cancelled", "skipped"];
const SYMBOLS: [&str; 11] = ["==", "!=", "<=", ">=", "<", ">", "(", ")", "[", "]", ","];

#[derive(Clone, Copy, PartialEq)]
enum Token<'a> {
    Symbol(&'a str),
    Text(&'a str),
    /// A number, `true` or `false`.
    Bare(&'a str),
    /// What a template could hold.
    Name(&'a str),
}

fn refusal(message: String) -> Invalid {
    Invalid::new(message).hint("write it as `region == 'north' and steps.count.rows > 0`")
}

fn tokens(text: &str) -> Result<Vec<Token<'_>>, Invalid> {
    let (mut tokens, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() {
        let enclosed =
            [("'", "'"), ("\"", "\""), ("{{", "}}")].into_iter().find(|(open, _)| rest.starts_with(open));
        let (token, after) = if let Some((open, close)) = enclosed {
            let unclosed = || refusal(format!("a `{open}` is not closed"));
            let (inside, after) = rest[open.len()..].split_once(close).ok_or_else(unclosed)?;
            if open == close && inside.contains("{{") {
                return Err(Invalid::new("nothing is filled in between quotes")
                    .hint("write the name bare, as in `region == 'north'`"));
            }
            (if open == close { Token::Text(inside) } else { Token::Name(inside.trim()) }, after)
        } else if let Some(symbol) = SYMBOLS.into_iter().find(|symbol| rest.starts_with(symbol)) {
            (Token::Symbol(symbol), &rest[symbol.len()..])
        } else {
            let ends_word = |c: char| c.is_whitespace() || "=!<>()[],&|".contains(c);
            let (word, after) = rest.split_at(rest.find(ends_word).unwrap_or(rest.len()));
            let token = match word {
                "" => return Err(refusal(format!("cannot read the condition from {}", quoted(rest)))),
                "and" | "or" | "not" | "in" => Token::Symbol(word),
                _ if number(word).is_some() || matches!(word, "true" | "false") => Token::Bare(word),
                _ => Token::Name(word),
            };
            (token, after)
        };
        tokens.push(token);
        rest = after.trim_start();
    }
    Ok(tokens)
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

/// Numbers are compared as numbers, and whole ones exactly.
fn compare(left: &str, right: &str) -> Ordering {
    let whole = left.parse::<i128>().ok().zip(right.parse().ok()).map(|(left, right)| left.cmp(&right));
    whole.or_else(|| number(left)?.partial_cmp(&number(right)?)).unwrap_or_else(|| left.cmp(right))
}

struct Operand<'a> {
    token: Token<'a>,
    text: Cow<'a, str>,
}

impl Operand<'_> {
    /// What is in quotes is text, even if it looks like a number.
    fn equals(&self, other: &Self) -> Result<bool, Invalid> {
        match (self.token, other.token) {
            (Token::Name(name), Token::Text(text)) | (Token::Text(text), Token::Name(name))
                if name.starts_with("steps.") && name.ends_with(".state") && !STATES.contains(&text) =>
            {
                Err(Invalid::new(format!("no step ends as {}", quoted(text))).hint(suggest(text, STATES)))
            }
            (Token::Text(_), _) | (_, Token::Text(_)) => Ok(self.text == other.text),
            _ => Ok(compare(&self.text, &other.text).is_eq()),
        }
    }
}

struct Evaluation<'a, F> {
    tokens: VecDeque<Token<'a>>,
    value: F,
    /// Whether the part that is being read can still change the answer.
    counts: bool,
}

impl<'a, F: Fn(&str) -> Result<Cow<'a, str>, Invalid>> Evaluation<'a, F> {
    fn takes(&mut self, symbol: &str) -> bool {
        self.tokens.pop_front_if(|token| *token == Token::Symbol(symbol)).is_some()
    }

    fn expect(&mut self, symbol: &str) -> Result<(), Invalid> {
        self.takes(symbol).then_some(()).ok_or_else(|| refusal(format!("a `{symbol}` is missing")))
    }

    fn any(&mut self, depth: usize) -> Result<bool, Invalid> {
        let (mut holds, counts) = (false, self.counts);
        loop {
            let mut all = self.one(depth)?;
            while self.takes("and") {
                self.counts &= all;
                all &= self.one(depth)?;
            }
            holds |= all;
            let has_more = self.takes("or");
            self.counts = counts && !(has_more && holds);
            if !has_more {
                return Ok(holds);
            }
        }
    }

    fn one(&mut self, depth: usize) -> Result<bool, Invalid> {
        if depth > limits::NESTING {
            return Err(refusal(format!("the condition nests more than {} deep", limits::NESTING)));
        }
        if self.takes("not") {
            return Ok(!self.one(depth + 1)?);
        }
        if self.takes("(") {
            return self.any(depth + 1).and_then(|holds| self.expect(")").map(|()| holds));
        }
        let left = self.operand()?;
        if self.takes("not") {
            return self.expect("in").and_then(|()| Ok(!self.is_listed(&left)?));
        }
        if self.takes("in") {
            return self.is_listed(&left);
        }
        if let Some(symbol) = ["==", "!="].into_iter().find(|symbol| self.takes(symbol)) {
            return Ok(left.equals(&self.operand()?)? == (symbol == "=="));
        }
        let tests = [Ordering::is_le, Ordering::is_ge, Ordering::is_lt, Ordering::is_gt];
        let Some((_, test)) =
            ["<=", ">=", "<", ">"].into_iter().zip(tests).find(|(symbol, _)| self.takes(symbol))
        else {
            return Ok(!["", "0", "false", "no", "off", "[]"]
                .iter()
                .any(|word| left.text.eq_ignore_ascii_case(word)));
        };
        let (left, right) = (left.text, self.operand()?.text);
        // By the order of texts, `error > 0` would hold.
        if self.counts && number(&left).is_some() != number(&right).is_some() {
            return Err(Invalid::new(format!(
                "{} and {} are not both numbers",
                quoted(&left),
                quoted(&right)
            )));
        }
        Ok(test(compare(&left, &right)))
    }

    fn is_listed(&mut self, value: &Operand<'a>) -> Result<bool, Invalid> {
        self.expect("[")?;
        let mut is_listed = value.equals(&self.operand()?)?;
        while self.takes(",") {
            is_listed |= value.equals(&self.operand()?)?;
        }
        self.expect("]").map(|()| is_listed)
    }

    fn operand(&mut self) -> Result<Operand<'a>, Invalid> {
        match self.tokens.pop_front() {
            Some(token @ (Token::Text(text) | Token::Bare(text))) => Ok(Operand { token, text: text.into() }),
            Some(token @ Token::Name(name)) => Ok(Operand { token, text: (self.value)(name)? }),
            Some(Token::Symbol(symbol)) => Err(refusal(format!("expected a value before `{symbol}`"))),
            None => Err(refusal("the condition ends where a value should be".into())),
        }
    }

    fn whole(mut self) -> Result<bool, Invalid> {
        let holds = self.any(0)?;
        match self.tokens.front() {
            Some(Token::Symbol(text) | Token::Text(text) | Token::Bare(text) | Token::Name(text)) => {
                Err(refusal(format!("expected `and` or `or` before {}", quoted(text))))
            }
            None => Ok(holds),
        }
    }
}

pub fn holds<'a>(condition: &'a str, value: impl Fn(&str) -> Cow<'a, str>) -> Result<bool, Invalid> {
    Evaluation { tokens: tokens(condition)?.into(), value: |name: &str| Ok(value(name)), counts: true }
        .whole()
}

/// Finds the mistakes that depend on no value.
pub(crate) fn check(condition: &str, check_name: impl Fn(&str) -> Result<(), Invalid>) -> Option<Invalid> {
    let value = |name: &str| check_name(name).map(|()| "".into());
    tokens(condition)
        .and_then(|tokens| Evaluation { tokens: tokens.into(), value, counts: false }.whole())
        .err()
}
