//! The API over TLS, with a private authority.

use std::net::TcpStream;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::api::Api;
use crate::harness::{Neap, Outcome};

pub fn write_certificates(neap: &Neap) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "an authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(["127.0.0.1".into(), "*.default.localhost".into()])
        .unwrap()
        .signed_by(&key, &authority)
        .unwrap();
    neap.write("ca.pem", &authority.pem());
    neap.write("cert.pem", &certificate.pem());
    neap.write("key.pem", &key.serialize_pem());
    neap.write("other-key.pem", &KeyPair::generate().unwrap().serialize_pem());
}

#[test]
fn curl_and_neap_reach_the_api_only_if_they_trust_its_authority() {
    let neap = Neap::with_settings("{tls_cert: $HERE/cert.pem, tls_key: $HERE/key.pem}");
    write_certificates(&neap);
    let api = Api::of(&neap);
    let address = api.url.strip_prefix("https://").unwrap();
    let _silent_client = TcpStream::connect(address).unwrap();
    let trusting = Outcome::of(api.curl("/api/v1/me").arg("--cacert").arg(neap.path("ca.pem"))).expect(0);
    assert_eq!(trusting.json()["user"]["name"], "owner");
    const UNTRUSTED: i32 = 60;
    Outcome::of(&mut api.curl("/api/v1/me")).expect(UNTRUSTED);
    let plain = Api { url: format!("http://{address}"), token: String::new() };
    assert_ne!(Outcome::of(&mut plain.curl("/healthz")).code, 0);

    let user = Neap::untouched();
    let log_in = |options: &str| {
        user.write("token", &api.token);
        let token = std::fs::File::open(user.path("token")).unwrap();
        Outcome::of(
            user.command(&format!("login {address} {options}")).env("NO_PROXY", "127.0.0.1").stdin(token),
        )
    };
    log_in("").expect(3).says("certificate");
    log_in(&format!("--ca {}", neap.path("ca.pem").display())).expect(0);
    assert_eq!(
        Outcome::of(user.command("run -- echo over TLS").env("NO_PROXY", "127.0.0.1")).stdout,
        "over TLS\n"
    );
    user.ok("logout");
}

#[test]
fn a_missing_or_wrong_key_stops_the_start_and_is_named() {
    let neap = Neap::new();
    write_certificates(&neap);
    neap.call("server --tls-cert cert.pem").expect(3).says("both `tls_cert` and `tls_key`");
    neap.call("server --tls-cert cert.pem --tls-key other-key.pem")
        .expect(3)
        .says("cannot use cert.pem with other-key.pem");
}
