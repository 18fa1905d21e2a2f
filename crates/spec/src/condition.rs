//! A step's `if`: comparisons, joined by `and`, `or` and `not`. A value is only ever compared, never parsed as more of it.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::VecDeque;

use crate::problem::quoted;
use crate::{Invalid, limits};

const SYMBOLS: [&str; 11] = ["==", "!=", "<=", ">=", "<", ">", "(", ")", "[", "]", ","];

#[derive(Clone, Copy, PartialEq)]
enum Token<'a> {
    Symbol(&'a str),
    Text(&'a str),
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
            (if open == close { Token::Text(inside) } else { Token::Name(inside.trim()) }, after)
        } else if let Some(symbol) = SYMBOLS.into_iter().find(|symbol| rest.starts_with(symbol)) {
            (Token::Symbol(symbol), &rest[symbol.len()..])
        } else {
            let ends_word = |c: char| c.is_whitespace() || "=!<>()[],&|".contains(c);
            let (word, after) = rest.split_at(rest.find(ends_word).unwrap_or(rest.len()));
            let token = match word {
                "" => return Err(refusal(format!("cannot read the condition from {}", quoted(rest)))),
                "and" | "or" | "not" | "in" => Token::Symbol(word),
                _ if number(word).is_some() || matches!(word, "true" | "false") => Token::Text(word),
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

struct Evaluation<'a, F> {
    tokens: VecDeque<Token<'a>>,
    value: F,
}

impl<'a, F: Fn(&str) -> Result<Cow<'a, str>, Invalid>> Evaluation<'a, F> {
    fn takes(&mut self, symbol: &str) -> bool {
        self.tokens.pop_front_if(|token| *token == Token::Symbol(symbol)).is_some()
    }

    fn expect(&mut self, symbol: &str) -> Result<(), Invalid> {
        self.takes(symbol).then_some(()).ok_or_else(|| refusal(format!("a `{symbol}` is missing")))
    }

    fn any(&mut self, depth: usize) -> Result<bool, Invalid> {
        let mut holds = false;
        loop {
            let mut all = self.one(depth)?;
            while self.takes("and") {
                all &= self.one(depth)?;
            }
            holds |= all;
            if !self.takes("or") {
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
        let left = left.as_ref();
        if self.takes("not") {
            return self.expect("in").and_then(|()| Ok(!self.is_listed(left)?));
        }
        if self.takes("in") {
            return self.is_listed(left);
        }
        let tests = [
            Ordering::is_eq,
            Ordering::is_ne,
            Ordering::is_le,
            Ordering::is_ge,
            Ordering::is_lt,
            Ordering::is_gt,
        ];
        let Some((symbol, test)) = SYMBOLS.into_iter().zip(tests).find(|(symbol, _)| self.takes(symbol))
        else {
            return Ok(!["", "0", "false", "no", "off", "[]"]
                .iter()
                .any(|word| left.eq_ignore_ascii_case(word)));
        };
        let right = self.operand()?;
        let right = right.as_ref();
        // By the order of texts, `error > 0` would hold.
        if symbol.starts_with(['<', '>'])
            && number(left).is_some() != number(right).is_some()
            && !left.is_empty()
            && !right.is_empty()
        {
            return Err(Invalid::new(format!("{} and {} are not both numbers", quoted(left), quoted(right))));
        }
        Ok(test(compare(left, right)))
    }

    fn is_listed(&mut self, value: &str) -> Result<bool, Invalid> {
        self.expect("[")?;
        let mut is_listed = compare(value, self.operand()?.as_ref()).is_eq();
        while self.takes(",") {
            is_listed |= compare(value, self.operand()?.as_ref()).is_eq();
        }
        self.expect("]").map(|()| is_listed)
    }

    fn operand(&mut self) -> Result<Cow<'a, str>, Invalid> {
        match self.tokens.pop_front() {
            Some(Token::Text(text)) => Ok(text.into()),
            Some(Token::Name(name)) => (self.value)(name),
            Some(Token::Symbol(symbol)) => Err(refusal(format!("expected a value before `{symbol}`"))),
            None => Err(refusal("the condition ends where a value should be".into())),
        }
    }
}

/// Every part is worked out, so that one evaluation finds every mistake.
pub fn holds<'a>(
    condition: &'a str,
    value: impl Fn(&str) -> Result<Cow<'a, str>, Invalid>,
) -> Result<bool, Invalid> {
    let mut evaluation = Evaluation { tokens: tokens(condition)?.into(), value };
    let holds = evaluation.any(0)?;
    match evaluation.tokens.front() {
        Some(Token::Symbol(text) | Token::Text(text) | Token::Name(text)) => {
            Err(refusal(format!("expected `and` or `or` before {}", quoted(text))))
        }
        None => Ok(holds),
    }
}
