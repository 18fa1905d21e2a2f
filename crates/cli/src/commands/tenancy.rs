//! `neap login`, `logout`, `whoami`, `token`, `user`, `secret` and `audit`.

use std::io::{IsTerminal, Read};
use std::net::IpAddr;

use anyhow::Result;
use neap_api::{self as api, AuditEntry, AuditQuery, Client, Me, Secret, Token, TokenRequest};
use neap_spec::{Name, Time, limits};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::get::LARGEST_PAGE;
use crate::arguments::Format;
use crate::arguments::tenancy::{self as arguments, SecretCommand, Tenancy, TokenCommand, UserCommand};
use crate::connection::{Connection, authority_from_environment, is_token, variable};
use crate::exit::{Status, bad_input};
use crate::login::{Login, read_authority};
use crate::terminal::{self, local_time, report, table};

pub async fn dispatch(command: Tenancy, format: Format) -> Result<Status> {
    match command {
        Tenancy::Login(arguments) => login(arguments, format).await,
        Tenancy::Logout => {
            let was_logged_in = Login::forget()?;
            let text = if was_logged_in { "logged out\n" } else { "you were not logged in\n" };
            report(format, &json!({"logged_out": was_logged_in}), |_| text.into())
        }
        Tenancy::Whoami => report(format, &Connection::open()?.client.get("me").await?, me_text),
        Tenancy::Token { command } => token(&Connection::open()?.client, command, format).await,
        Tenancy::User(command) => user(&Connection::open()?.client, command, format).await,
        Tenancy::Secret(command) => secret(&Connection::open()?.client, command, format).await,
        Tenancy::Audit(arguments) => audit(&Connection::open()?.client, arguments, format).await,
    }
}

async fn login(arguments: arguments::Login, format: Format) -> Result<Status> {
    let url =
        if arguments.url.contains("://") { arguments.url } else { format!("https://{}", arguments.url) };
    let parsed: api::Url =
        url.parse().map_err(|error| bad_input(format!("`{url}` is not a URL: {error}")))?;
    let host = parsed.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    if parsed.scheme() != "https" && !is_loopback && !arguments.allow_plaintext {
        return Err(bad_input(
            "the token would cross the network in the clear; use https, or pass --allow-plaintext",
        ));
    }
    let authority =
        arguments.ca.map_or_else(authority_from_environment, |file| read_authority(&file).map(Some))?;
    let token = match variable("NEAP_TOKEN") {
        Some(token) => token,
        None => String::from_utf8_lossy(&read_hidden("token")?).trim().into(),
    };
    if !is_token(&token) {
        return Err(bad_input(
            "give your token on standard input; a server admin makes one with `neap token create`",
        ));
    }
    let client = Client::new(&url, token.clone(), authority.as_deref())?;
    let me: Me = client.get("me").await?;
    Login { url: client.url().into(), token, authority }.store()?;
    report(format, &me, |me| format!("logged in to {} as {}\n", client.url(), me.user.name))
}

/// From standard input, less one last newline. A terminal does not show it.
fn read_hidden(what: &str) -> Result<Vec<u8>> {
    if std::io::stdin().is_terminal() {
        let terminal = console::Term::stderr();
        terminal.write_str(&format!("{what}: "))?;
        return Ok(terminal.read_secure_line()?.into());
    }
    let bytes = read_bounded(std::io::stdin())?;
    Ok(bytes.strip_suffix(b"\r\n").or(bytes.strip_suffix(b"\n")).unwrap_or(&bytes).into())
}

/// Enough for the server to see that a value is too long.
fn read_bounded(from: impl Read) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(limits::SECRET_BYTES as u64 + 3).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn joined<'a>(names: impl IntoIterator<Item = &'a Name>) -> String {
    names.into_iter().map(Name::as_str).collect::<Vec<_>>().join(", ")
}

fn me_text(Me { user, roles, queue, expires_at }: &Me) -> String {
    let roles = roles.iter().map(|(queue, role)| format!("{role} of {queue}"));
    let roles: Vec<_> = user.admin.then(|| "server admin".into()).into_iter().chain(roles).collect();
    terminal::facts([
        ("user", user.name.to_string()),
        ("groups", joined(&user.groups)),
        ("roles", if roles.is_empty() { "none".into() } else { roles.join(", ") }),
        ("queue", queue.to_string()),
        ("expires", expires_at.map(local_time).unwrap_or_default()),
    ])
}

async fn list<T: DeserializeOwned + serde::Serialize, const N: usize>(
    client: &Client,
    path: &str,
    format: Format,
    heading: [&str; N],
    row: impl Fn(&T) -> [String; N],
) -> Result<Status> {
    let all = client.list(path, &[("limit", LARGEST_PAGE)], usize::MAX).await?;
    report(format, &all, |all: &Vec<T>| table(heading, all.iter().map(row)))
}

async fn delete(client: &Client, path: String, format: Format) -> Result<Status> {
    report(format, &client.delete(&path).await?, |deleted| super::apply::describe(deleted, false))
}

async fn token(client: &Client, command: Option<TokenCommand>, format: Format) -> Result<Status> {
    match command {
        None => report(format, &json!({"token": client.token()}), |_| format!("{}\n", client.token())),
        Some(TokenCommand::Create { user, expires, label }) => {
            let token: Token =
                client.post("tokens", &TokenRequest { user, expires_in: expires, label }).await?;
            let until = local_time(token.expires_at);
            terminal::note(format!(
                "{}'s token {} lasts until {until}, and is shown only now",
                token.user, token.id
            ));
            report(format, &token, |token| token.token.clone().unwrap_or_default() + "\n")
        }
        Some(TokenCommand::List) => {
            let row = |token: &Token| {
                let note = if token.expires_at <= Time::now() { "expired" } else { "" };
                let (created, expires) = (local_time(token.created_at), local_time(token.expires_at));
                [
                    token.id.clone(),
                    token.user.to_string(),
                    joined(&token.label),
                    created,
                    expires,
                    note.into(),
                ]
            };
            list(client, "tokens", format, ["ID", "USER", "LABEL", "CREATED", "EXPIRES", ""], row).await
        }
        Some(TokenCommand::Revoke { id }) => delete(client, format!("tokens/{id}"), format).await,
    }
}

async fn user(client: &Client, command: UserCommand, format: Format) -> Result<Status> {
    let wire = |arguments::User { name, groups, admin }| api::User {
        name,
        groups: groups.into_iter().collect(),
        admin,
    };
    match command {
        UserCommand::Add(user) => {
            report(format, &client.post("users", &wire(user)).await?, |user: &api::User| {
                format!("user {0} created; give them a token with `neap token create {0}`\n", user.name)
            })
        }
        UserCommand::Set(user) => {
            let (path, json) = (format!("users/{}", user.name), serde_json::to_vec(&wire(user))?);
            report(format, &client.put(&path, json).await?, |user: &api::User| {
                format!("user {} updated\n", user.name)
            })
        }
        UserCommand::List => {
            let row = |user: &api::User| {
                [
                    user.name.to_string(),
                    joined(&user.groups),
                    if user.admin { "server admin" } else { "" }.into(),
                ]
            };
            list(client, "users", format, ["USER", "GROUPS", ""], row).await
        }
        UserCommand::Delete { name } => delete(client, format!("users/{name}"), format).await,
    }
}

async fn secret(client: &Client, command: SecretCommand, format: Format) -> Result<Status> {
    match command {
        SecretCommand::Set { name, file } => {
            let value = match file {
                Some(file) => std::fs::File::open(&file)
                    .and_then(read_bounded)
                    .map_err(|error| bad_input(format!("cannot read {}: {error}", file.display())))?,
                None => read_hidden("value")?,
            };
            let secret: Secret = client.put(&format!("secrets/{name}"), value).await?;
            report(format, &secret, |secret| format!("secret {}/{} set\n", secret.tenant, secret.name))
        }
        SecretCommand::List => {
            let row = |Secret { name, tenant, set_by, set_at }: &Secret| {
                [name.to_string(), tenant.to_string(), local_time(*set_at), set_by.to_string()]
            };
            list(client, "secrets", format, ["NAME", "TENANT", "SET", "BY"], row).await
        }
        SecretCommand::Delete { name } => delete(client, format!("secrets/{name}"), format).await,
    }
}

async fn audit(client: &Client, arguments: arguments::Audit, format: Format) -> Result<Status> {
    let arguments::Audit { queue, user, before, limit } = arguments;
    let query = AuditQuery { queue, user, before, limit: Some(limit.min(LARGEST_PAGE)) };
    let row = |entry: &AuditEntry| {
        [
            entry.id.to_string(),
            local_time(entry.at),
            entry.user.as_ref().map_or("-", Name::as_str).into(),
            if entry.allowed { "allowed" } else { "refused" }.into(),
            format!("{} {}", entry.action, entry.target),
            entry.queue.as_ref().map(ToString::to_string).unwrap_or_default(),
            entry.detail.clone().unwrap_or_default(),
        ]
    };
    report(format, &client.list("audit", &query, limit).await?, |entries: &Vec<_>| {
        table(["ID", "WHEN", "WHO", "RESULT", "WHAT", "QUEUE", ""], entries.iter().map(row))
    })
}
